/* As much of POSIX as the bundles' thread pool uses, so that the runner times the very pool that apps get. */

int pthread_create(thread **started, const void *, void (*body)(void *), void *argument) {
  return !(*started = start_thread(body, argument));
}

int pthread_join(thread *ending, void **) { return join_thread(ending), 0; }

int sched_yield(void) { return SYSTEM(sched_yield, 0); }

int getpid(void) { return SYSTEM(getpid, 0); }

int clock_gettime(int clock, timespec *time) { return read_clock(clock, time); }

/* The runner handles no signals, so their masks do not matter. */
int sigfillset(void *) { return 0; }
int sigdelset(void *, int) { return 0; }
int pthread_sigmask(int, const void *, void *) { return 0; }

int sem_init(int *count, int, unsigned start) { return *count = start, 0; }

int sem_destroy(int *) { return 0; }

int sem_post(int *count) {
  __atomic_add_fetch(count, 1, __ATOMIC_SEQ_CST);
  return SYSTEM(futex, count, FUTEX_WAKE, 1) < 0;
}

int sem_wait(int *count) {
  for (;;) {
    int seen = __atomic_load_n(count, __ATOMIC_SEQ_CST);
    if (!seen) SYSTEM(futex, count, FUTEX_WAIT, 0);
    else if (__atomic_compare_exchange_n(count, &seen, seen - 1, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) return 0;
  }
}
