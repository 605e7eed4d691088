/* Some digits as text, for the examples to read. */
#ifndef DRAWINGS_H
#define DRAWINGS_H

enum { SIDE = 8, PIXELS = SIDE * SIDE, DRAWINGS = 4 };

static const char *const drawing_rows[SIDE] = {
    "  +##   " "   +#+  " "  +###+ " "   ##   ",
    "  ####+ " "   ##+  " "  #++## " "  +#+   ",
    " +#  #+ " "  +##+  " "     #+ " "  ##    ",
    " +#  +# " " +###+  " "   +##+ " "  #+    ",
    " +#  +# " "   ##+  " "  ####+ " "  ####+ ",
    " +#  #+ " "   ##+  " "   +#   " "  ## +# ",
    "  #+##  " "   ##+  " "   #+   " "  ##++# ",
    "  +##   " "   +##  " "  +#    " "   ###+ ",
};

/* Ink is 1 and paper is 0, as in the model's training images. */
static void draw(int number, float *image) {
  for (int row = 0; row < SIDE; row++)
    for (int column = 0; column < SIDE; column++) {
      char mark = drawing_rows[row][number * SIDE + column];
      *image++ = mark == '#' ? 1.0f : mark == '+' ? 0.5f : 0.0f;
    }
}

#endif
