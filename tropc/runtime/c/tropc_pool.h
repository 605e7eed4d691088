/* A small thread pool for bundles compiled by tropc. It is optional, and one copy serves every bundle.
 *
 *   tropc_pool pool;
 *   size_t threads = tropc_pool_init(&pool, 4);
 *   net_init(&context, arena, net_arena_bytes(batch, threads), batch, threads);
 *   net_set_parallel_for(&context, tropc_pool_run, &pool);
 *
 * Its threads watch for work for a fraction of a millisecond after each job, and then sleep. They block signals.
 */
#ifndef TROPC_POOL_H
#define TROPC_POOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TROPC_POOL_MOST_THREADS 64

/* The caller owns it, and must not move or copy it between init and destroy. Its contents are private. */
typedef struct tropc_pool {
  uint64_t opaque[256];
} tropc_pool;

/* Starts `threads` - 1 threads, since the caller of tropc_pool_run works too. Returns how many there are with that
 * caller: fewer than asked for above TROPC_POOL_MOST_THREADS or if the system refuses, and never less than 1. */
size_t tropc_pool_init(tropc_pool *pool, size_t threads);

/* A tropc_parallel_for, whose `pool` is a tropc_pool. Any thread may call it at any time: while the pool is busy,
 * and in the child of a fork, the tasks all run on the calling thread. */
void tropc_pool_run(void *pool, void (*task)(void *data, size_t index), void *data, size_t count);

/* Ends the threads and waits for them. No tropc_pool_run may be under way. The child of a fork may call it too. */
void tropc_pool_destroy(tropc_pool *pool);

#ifdef __cplusplus
}
#endif

#endif
