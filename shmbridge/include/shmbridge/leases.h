/* Locks that die with their holder, and waiting by polling. */

enum { SHMB_GETLK_ = 36, SHMB_SETLK_ = 37 }; /* F_OFD_*, which glibc shows only with _GNU_SOURCE */
enum { SHMB_MAX_LEASES_ = 4096 };

SHMB_API double shmb_now_(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Naps grow with the wait. Returns 0, without a nap, once `timeout` is spent. */
SHMB_API int shmb_nap_(double began, double timeout) {
  double waited = shmb_now_() - began;
  struct timespec nap = {0, waited > 0.4 ? 20000000 : 100000 + (long)(waited * 5e7)};
  if (!(waited < timeout)) return 0;
  nanosleep(&nap, NULL);
  return 1;
}

/* A forked child would keep leases alive, so their descriptors are listed (plus one) and closed there. */
SHMB_API int *shmb_slots_(void) {
  static int slots[SHMB_MAX_LEASES_];
  return slots;
}

SHMB_API void shmb_after_fork_(void) {
  for (int *slot = shmb_slots_(); slot < shmb_slots_() + SHMB_MAX_LEASES_; *slot++ = 0)
    if (*slot) close(*slot - 1);
}

/* Takes over `fd`. Returns 0, with errno set, if that is -1 or there are too many. */
SHMB_API int shmb_hold_(shmb_lease_ *lease, int fd) {
  static int hooked;
  if (fd < 0) return 0;
  if (!__atomic_exchange_n(&hooked, 1, __ATOMIC_SEQ_CST)) pthread_atfork(NULL, NULL, shmb_after_fork_);
  for (int *slot = shmb_slots_(); slot < shmb_slots_() + SHMB_MAX_LEASES_; slot++)
    if (__sync_bool_compare_and_swap(slot, 0, fd + 1)) {
      lease->fd = fd, lease->slot = slot, lease->pid = getpid();
      return 1;
    }
  close(fd);
  errno = EMFILE;
  return 0;
}

SHMB_API int shmb_is_open_(const shmb_lease_ *lease) { return lease->slot && lease->pid == getpid(); }

SHMB_API void shmb_drop_(shmb_lease_ *lease) {
  if (shmb_is_open_(lease)) __atomic_store_n(lease->slot, 0, __ATOMIC_SEQ_CST), close(lease->fd);
  lease->slot = NULL;
}

/* The resulting lock type, or -1. Never blocks. */
SHMB_API int shmb_fcntl_(int fd, int command, int type, int byte) {
  struct flock lock;
  memset(&lock, 0, sizeof lock);
  lock.l_type = (short)type, lock.l_whence = SEEK_SET, lock.l_start = byte, lock.l_len = 1;
  return fcntl(fd, command, &lock) ? -1 : lock.l_type;
}

SHMB_API int shmb_lock_(int fd, int type, int byte) { return shmb_fcntl_(fd, SHMB_SETLK_, type, byte) >= 0; }

SHMB_API int shmb_is_held_(int fd, int byte) {
  int type = shmb_fcntl_(fd, SHMB_GETLK_, F_WRLCK, byte);
  return type >= 0 && type != F_UNLCK;
}

SHMB_API int shmb_is_at_(int fd, const char *path) {
  struct stat held, named;
  return !fstat(fd, &held) && !stat(path, &named) && held.st_ino == named.st_ino && held.st_dev == named.st_dev;
}
