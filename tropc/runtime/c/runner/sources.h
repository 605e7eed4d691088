/* Reading a device's files and commands, once or at intervals. A source is a path, or "!" and a command. */

enum { READING_BYTES = 1 << 20, LOG_BYTES = 1 << 26 };

static char *shell, **environment;

static long read_to_end(int file, char *text) {
  long length = 0, more;
  while ((more = SYSTEM(read, file, text + length, READING_BYTES - length)) > 0) length += more;
  return more < 0 ? more : length;
}

/* The names, each ended by a zero byte. */
static long read_folder(int folder, char *text) {
  enum { LENGTH_AT = 16, NAME_AT = 19 }; /* in a linux_dirent64 */
  alignas(8) char entries[4096];
  long length = 0, filled;
  while (length + sizeof entries < READING_BYTES && (filled = SYSTEM(getdents64, folder, entries, sizeof entries)) > 0)
    for (char *entry = entries; entry < entries + filled; entry += *(uint16_t *)(entry + LENGTH_AT))
      for (char *name = entry + NAME_AT; (text[length++] = *name); name++) {}
  return length;
}

/* What the command prints on either stream. */
static long read_command(const char *command, char *text) {
  int ends[2];
  long result = SYSTEM(pipe2, ends, O_CLOEXEC);
  if (result < 0) return result;
  long child = SYSTEM(clone, SIGCHLD);
  if (!child) {
    const char *arguments[] = {shell, "-c", command, nullptr};
    SYSTEM(prctl, PR_SET_PDEATHSIG, SIGKILL);
    for (int stream = 0; stream < 3; stream++) SYSTEM(dup3, ends[1], stream);
    SYSTEM(execve, shell, arguments, environment);
    quit(127);
  }
  SYSTEM(close, ends[1]);
  result = child < 0 ? child : read_to_end(ends[0], text);
  SYSTEM(close, ends[0]);
  if (child > 0) SYSTEM(wait4, child);
  return result;
}

/* Fills at most READING_BYTES. Returns their number, or the error's number negated. */
static long read_source(const char *source, char *text) {
  if (*source == '!') return read_command(source + 1, text);
  long file = SYSTEM(openat, AT_FDCWD, source, O_CLOEXEC);
  if (file < 0) return file;
  long length = read_to_end(file, text);
  if (length == -EISDIR) length = read_folder(file, text);
  SYSTEM(close, file);
  return length;
}

/* Its text follows it, padded to 8 bytes. */
typedef struct {
  int64_t nanoseconds, length;
} reading;

/* `sources` are each ended by a zero byte, and all by another. */
static struct {
  thread *thread;
  const char *sources;
  timespec pause;
  char *log;
  size_t logged;
  int stopping;
} watch;

/* The readings stay on the device until the end, so that its radio is as quiet at work as at rest. */
static void keep_watch(void *) {
  while (!__atomic_load_n(&watch.stopping, __ATOMIC_RELAXED)) {
    for (const char *source = watch.sources; *source;) {
      if (watch.logged + sizeof(reading) + READING_BYTES > LOG_BYTES) return;
      reading *next = (reading *)(watch.log + watch.logged);
      next->length = read_source(source, (char *)(next + 1));
      next->nanoseconds = now();
      watch.logged += sizeof(reading) + (next->length > 0 ? (next->length + 7) & -8 : 0);
      while (*source++) {}
    }
    SYSTEM(futex, &watch.stopping, FUTEX_WAIT, 0, &watch.pause);
  }
}
