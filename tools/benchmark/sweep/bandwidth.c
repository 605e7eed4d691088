// Reads some arrays and writes another, each once and all at an even pace, with nothing else to do.

typedef unsigned long size;
typedef unsigned line __attribute__((vector_size(64)));

enum { STEP = 8, AHEAD = 32 };  // in lines

// `cut` into that many streams, which advance side by side. `position` counts in 1/65536 of a step.
static inline __attribute__((always_inline)) void move(line *const *arrays, const size *lines, size count,
                                                       const size cut, const int prefetches) {
  size steps = 1, position[count], pace[count];
  for (size n = 0; n < count; n++) steps = lines[n] / cut / STEP > steps ? lines[n] / cut / STEP : steps;
  steps = (steps + 3) / 4;
  for (size n = 0; n < count; n++) position[n] = 0, pace[n] = (lines[n] / cut / STEP << 16) / steps;
  line seen[4] = {0};
  while (steps--) {
    for (size n = 0; n < count; n++) {
      line *at = arrays[n] + (position[n] >> 16) * STEP;
      position[n] += pace[n];
      for (line *stop = arrays[n] + (position[n] >> 16) * STEP; at < stop; at += STEP) {
        for (size stream = 0; stream < cut; stream++) {
          line *here = at + stream * (lines[n] / cut);
          for (size k = 0; k < STEP * prefetches; k++) __builtin_prefetch(here + AHEAD + k);
          if (n + 1 < count) {
            for (size k = 0; k < STEP; k++) seen[k % 4] |= here[k];
          } else {
            for (size k = 0; k < STEP; k++) here[k] = seen[k % 4];
          }
        }
      }
    }
  }
  *arrays[count - 1] = seen[0] | seen[1] | seen[2] | seen[3];
}

#define VARIANT(name, cut, prefetches)                                         \
  void name(size calls, line *const *arrays, const size *lines, size count) { \
    while (calls--) {                                                          \
      move(arrays, lines, count, cut, prefetches);                             \
      __asm__ volatile("" ::: "memory");                                       \
    }                                                                          \
  }

// The last array is the one that is written.
VARIANT(one_stream, 1, 0)
VARIANT(one_stream_prefetched, 1, 1)
VARIANT(four_streams, 4, 0)
