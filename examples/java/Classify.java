import ai.tropc.DigitsModel;

/** Reads two drawn digits in one batch. */
public final class Classify {
  private static final int SIDE = 8;
  private static final String[] ROWS = {
    "   +#+    +###+ ",
    "   ##+    #++## ",
    "  +##+       #+ ",
    " +###+     +##+ ",
    "   ##+    ####+ ",
    "   ##+     +#   ",
    "   ##+     #+   ",
    "   +##    +#    ",
  };

  /** Ink is 1 and paper is 0, as in the model's training images. */
  private static float[] draw(int count) {
    float[] images = new float[count * SIDE * SIDE];
    for (int i = 0; i < images.length; i++) {
      char mark = ROWS[i / SIDE % SIDE].charAt(i / (SIDE * SIDE) * SIDE + i % SIDE);
      images[i] = " +#".indexOf(mark) / 2f;
    }
    return images;
  }

  public static void main(String[] arguments) {
    System.out.println(DigitsModel.INPUTS.get(0));
    int count = ROWS[0].length() / SIDE;
    int classes = DigitsModel.OUTPUTS.get(0).getLength();
    try (DigitsModel model = new DigitsModel(2)) {
      float[] scores = model.run(draw(count));
      for (int image = 0; image < count; image++) {
        int best = 0;
        for (int digit = 1; digit < classes; digit++) {
          if (scores[image * classes + digit] > scores[image * classes + best]) best = digit;
        }
        System.out.println("drawing " + image + " is a " + best);
      }
    }
  }
}
