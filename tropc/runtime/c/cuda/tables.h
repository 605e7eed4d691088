/* How a bundle describes its model to the launcher. See backends/cuda/module.py. */

/* An input or output. `bytes` is one sample's. */
typedef struct {
  size_t bytes;
  bool batched;
} port;

/* Machine code, or PTX. That of a GPU which is built into a board suits no other GPU. */
typedef struct {
  const char *name;
  const unsigned char *content;
  int capability;
  enum { MACHINE_CODE, BOARD_MACHINE_CODE, PTX } kind;
} image;

/* `at` is a port's number, or else an offset in bytes. In the arena it is multiplied by the samples held. */
typedef struct {
  enum { PORT, ARENA, WEIGHTS, STATUS_WORD } space;
  size_t at;
} argument;

typedef struct {
  int kernel, layer;
  unsigned threads;
  size_t samples, items, items_per_block, repeats;
  size_t least_batch, most_batch;
  int first_argument, argument_count;
} launch;
