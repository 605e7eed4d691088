#ifndef TROPC_PARALLEL_FOR_DEFINED
#define TROPC_PARALLEL_FOR_DEFINED
typedef void (*tropc_task)(void *data, size_t index);

/* Calls task(data, index) once for each index below `count`, and returns when all have returned, with their
 * writes visible, as after joining threads. Any order and any threads will do: tasks never wait for each other. */
typedef void (*tropc_parallel_for)(void *pool, tropc_task task, void *data, size_t count);
#endif
