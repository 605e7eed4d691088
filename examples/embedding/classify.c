/* The shortest way to call a bundle: one image at a time, on this thread, with no allocation. */
#include <stdio.h>

#include "digits.h"
#include "drawings.h"

static unsigned char arena[DIGITS_ARENA_BYTES];

int main(void) {
  tropc_tensor_info input;
  digits_describe_input(0, &input);
  printf("%s:", input.name);
  for (size_t axis = 0; axis < input.rank; axis++) printf(" %zu", input.shape[axis]);
  puts("");

  for (int number = 0; number < DRAWINGS; number++) {
    float image[DIGITS_INPUT0_ELEMENTS], scores[DIGITS_OUTPUT0_ELEMENTS];
    draw(number, image);
    tropc_status status = digits_run(arena, image, scores);
    if (status != TROPC_OK) {
      fprintf(stderr, "%s\n", digits_status_message(status));
      return 1;
    }
    int best = 0;
    for (int digit = 1; digit < DIGITS_OUTPUT0_ELEMENTS; digit++)
      if (scores[digit] > scores[best]) best = digit;
    printf("drawing %d is a %d\n", number, best);
  }
  return 0;
}
