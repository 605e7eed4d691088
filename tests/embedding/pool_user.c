/* Holds the pool to the contracts of its header, and exits with the line of the first that it breaks. */
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tropc_pool.h"

#define EXPECT(condition) \
  if (!(condition)) exit(__LINE__)

enum { THREADS = 4, MOST_TASKS = 9 };
static tropc_pool pool;

static void count_up(void *counts, size_t index) { ((int *)counts)[index]++; }

static void *run_many_jobs(void *unused) {
  for (size_t round = 0; round < 2000; round++) {
    int counts[MOST_TASKS] = {0};
    size_t tasks = round % MOST_TASKS;
    tropc_pool_run(&pool, count_up, counts, tasks);
    for (size_t i = 0; i < MOST_TASKS; i++) EXPECT(counts[i] == (i < tasks));
    if (round % 100 == 0) usleep((useconds_t)round / 4); /* catches the threads as they fall asleep */
  }
  return unused;
}

static void nest(void *counts, size_t index) { tropc_pool_run(&pool, count_up, (int *)counts + 2 * index, 2); }

/* Ends only if every thread takes part. The helpers then linger, so that the caller goes to sleep. */
static void meet(void *arrived, size_t index) {
  __atomic_add_fetch((int *)arrived, 1, __ATOMIC_SEQ_CST);
  while (__atomic_load_n((int *)arrived, __ATOMIC_SEQ_CST) < THREADS) sched_yield();
  if (index) usleep(5000);
}

int main(void) {
  EXPECT(tropc_pool_init(&pool, 0) == 1);
  run_many_jobs(NULL);
  tropc_pool_destroy(&pool);
  EXPECT(tropc_pool_init(&pool, SIZE_MAX) == TROPC_POOL_MOST_THREADS);
  tropc_pool_destroy(&pool);
  tropc_pool_destroy(&pool);

  EXPECT(tropc_pool_init(&pool, THREADS) == THREADS);
  pthread_t other;
  EXPECT(!pthread_create(&other, NULL, run_many_jobs, NULL));
  run_many_jobs(NULL);
  EXPECT(!pthread_join(other, NULL));

  int nested[4] = {0};
  tropc_pool_run(&pool, nest, nested, 2);
  for (int i = 0; i < 4; i++) EXPECT(nested[i] == 1);

  /* Idle threads sleep, and all wake again. Spinning ones would use the whole pause. */
  usleep(50000);
  clock_t before = clock();
  usleep(200000);
  EXPECT(clock() - before < CLOCKS_PER_SEC / 20);
  int arrived = 0;
  tropc_pool_run(&pool, meet, &arrived, THREADS);

  pid_t child = fork();
  run_many_jobs(NULL);
  tropc_pool_destroy(&pool);
  if (!child) _exit(0);
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  return 0;
}
