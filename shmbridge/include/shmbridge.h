/* shmbridge.h: hand a tensor to another program through shared memory, and get a model back.
 *
 * Protocol version 1, as docs/protocol.md states it. C11 or C++17, Linux, nothing to link.
 * With a strict -std=c11, include this header first.
 *
 * Calls return a shmb_status and never abort; after a failure, the handle's `error` says why.
 * A handle is used by one thread at a time. Close every handle that was opened, even if opening failed.
 * Names that end in an underscore are private.
 */
#ifndef SHMBRIDGE_H
#define SHMBRIDGE_H

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>
#ifndef O_CLOEXEC
#error "include shmbridge.h before the system's headers, or compile with -D_DEFAULT_SOURCE"
#endif

/* ---- The bytes in shared memory. Offsets count from the start of a segment. ---- */

#define SHMB_VERSION 1
#define SHMB_MAX_MODES 32
#define SHMB_MAX_PARTS 65536
#define SHMB_MAX_INDEX (INT64_C(1) << 62)

enum { SHMB_CONTROL = 1, SHMB_PART, SHMB_MODEL };
enum { SHMB_WRITING = 1, SHMB_READY, SHMB_RUNNING, SHMB_DONE, SHMB_FAILED };
enum { SHMB_I32 = 1, SHMB_U32, SHMB_I64, SHMB_U64, SHMB_F32, SHMB_F64, SHMB_U8 };
enum { SHMB_MODES_BY_NNZ = 1, SHMB_NNZ_BY_MODES, SHMB_DENSE_C, SHMB_DENSE_FORTRAN };
enum { SHMB_OWNER_BYTE, SHMB_USERS_BYTE, SHMB_MUTEX_BYTE, SHMB_CLAIM_BYTE }; /* of a control segment, for locks */

typedef struct {
  char magic[8]; /* SHMBRIDG */
  uint32_t version, kind;
  uint64_t size; /* of the whole segment, in bytes */
  char run[32];
  uint32_t writer, reserved;
} shmb_header;

typedef struct {
  shmb_header header;
  uint32_t state, closed;
  uint64_t round, ticket, generation;
  int64_t created; /* seconds since 1970 */
  uint32_t has_guess, result_writer, fault;
  int32_t failed_proc;
  uint32_t parts, order;
  int64_t base;
  uint32_t has_labels, reserved;
  int64_t shape[SHMB_MAX_MODES];
  char message[1024], request[2048];
} shmb_control_record;

typedef struct {
  shmb_header header;
  uint32_t storage, reserved, index_type, value_type, order, sorted;
  int64_t base;
  uint64_t nnz, coords_offset, values_offset;
  uint8_t sorted_by[SHMB_MAX_MODES];
  int64_t starts[SHMB_MAX_MODES], stops[SHMB_MAX_MODES];
} shmb_part_header;

typedef struct {
  shmb_header header;
  uint32_t family, arrays;
} shmb_model_header;

typedef struct {
  char name[24];
  uint32_t type, dimensions;
  uint64_t shape[3], offset;
} shmb_array_entry;

static_assert(sizeof(shmb_control_record) == 3472 && sizeof(shmb_part_header) == 664, "unexpected padding");

/* ---- What callers hold. ---- */

typedef enum {
  SHMB_OK,
  SHMB_BAD_INPUT, /* an argument, a file, a segment, or the data as the consumer found it */
  SHMB_FAILURE,   /* the peer failed or died, or the system refused */
  SHMB_TIMEOUT,   /* the peer did not appear */
  SHMB_CLOSED     /* the producer has finished */
} shmb_status;

typedef struct {
  int index_type, value_type, storage; /* dense storage ignores the index type and the sort */
  int64_t base;                        /* the first index of every mode */
  const uint8_t *sorted_by;            /* the sort's modes, slowest first, or NULL for any order */
} shmb_layout;

typedef struct {
  char *start;
  size_t size;
} shmb_mapping_;

/* The nonzeros of one box; or if it is dense, a value for each cell and no coordinates.
 * The arrays belong to the handle; a consumer's are read-only. */
typedef struct {
  shmb_part_header info; /* a private copy: types, order, base, the half-open box */
  int64_t nnz;
  void *coords; /* index k of entry n is element k * mode_stride + n * entry_stride */
  int64_t mode_stride, entry_stride;
  void *values;
  shmb_mapping_ mapping_;
} shmb_part;

/* The sum over r of weights[r] times the outer product of column r of each factor. */
typedef struct {
  int order;
  int64_t rank, shape[SHMB_MAX_MODES];
  const double *weights, *factors[SHMB_MAX_MODES]; /* factor k is shape[k] x rank, row by row */
  const char *report;                              /* a JSON object without a final NUL, or NULL */
  size_t report_size;
} shmb_model;

/* A node of a hierarchical Tucker model, over the modes from `first` to `last`. A leaf's basis is its mode's length x
 * rank, and an inner node's is the left child's rank x the right child's x its own. The last index is fastest. */
typedef struct {
  int first, last, left, right; /* the children's places among the nodes, or -1 */
  int64_t rank;
  const double *basis;
} shmb_ht_node;

typedef struct {
  int count; /* of nodes. Children come before their parent, and the root, of rank 1, is last */
  shmb_ht_node nodes[2 * SHMB_MAX_MODES - 1];
} shmb_ht_model;

typedef struct {
  int fd, *slot; /* open only while `slot` is set, and only in process `pid` */
  uint32_t writer;
  pid_t pid;
} shmb_lease_;

typedef struct {
  char error[1280], run[33];
  shmb_part *parts; /* this writer's; the array moves when one is added, the data does not */
  int part_count;
  shmb_model model; /* after shmb_wait, until the next shmb_ask or shmb_begin_parts */
  shmb_ht_model ht; /* in its place after "method: ht"; then `model` has only the report */
  shmb_mapping_ model_mapping_;
  shmb_part_header layout_;
  shmb_lease_ control_, metadata_;
  char *path_, *description_;
  pid_t pid_;
  uint64_t checksum_; /* of the parts, as shmb_ask offered them */
} shmb_producer;

/* A claimed round. Plain bytes, to be broadcast to the consumer's other processes. */
typedef struct {
  char run[33], request[2049];
  uint64_t number, ticket, generation;
  uint32_t has_guess;
} shmb_round;

typedef struct {
  char error[1280], run[33];
  int writers, writers_here; /* in the whole run, and on this node */
  int decides;               /* writer 0 is on this node */
  int node;                  /* its lowest writer, or `writers` if it has none: a key to group processes by */
  shmb_round round;          /* this and the rest are set by shmb_join */
  int order;
  int64_t base, shape[SHMB_MAX_MODES];
  shmb_part *parts; /* all of this node's, until the next shmb_join */
  int part_count;
  shmb_model guess; /* on the deciding node, if round.has_guess */
  shmb_mapping_ guess_mapping_;
  shmb_lease_ *controls_;
} shmb_consumer;

#define SHMB_API static inline

/* ---- Producing: open, begin_parts, add_part and fill, publish, then ask and wait as often as you like. ---- */

/* Sweeps dead runs and starts this one. Writer 0 passes a NULL `run`; the other writers pass writer 0's p->run. */
SHMB_API shmb_status shmb_producer_open(shmb_producer *p, const char *run, int writer);
/* Drops this writer's parts and starts a new set. Every writer calls it equally often. */
SHMB_API shmb_status shmb_begin_parts(shmb_producer *p, int order, const int64_t *shape, shmb_layout layout);
/* Appends to p->parts an empty part of exactly `nnz` entries, for the half-open box from `starts` to `stops`. */
SHMB_API shmb_status shmb_add_part(shmb_producer *p, const int64_t *starts, const int64_t *stops, int64_t nnz);
/* The same for dense storage, with a value for every cell of the box. */
SHMB_API shmb_status shmb_add_dense_part(shmb_producer *p, const int64_t *starts, const int64_t *stops);
/* Text about this writer's parts, to send to writer 0. It belongs to the handle. NULL if memory ran out. */
SHMB_API const char *shmb_describe(shmb_producer *p);
/* Writer 0 writes the metadata file, given every writer's description in order; a lone writer passes 1 and NULL. */
SHMB_API shmb_status shmb_publish(shmb_producer *p, const char *path, int writers, const char *const *descriptions);
/* Raises READY, on writer 0 last. `request` is lines such as "rank: 16\n". Only writer 0's `guess` counts; or NULL. */
SHMB_API shmb_status shmb_ask(shmb_producer *p, const char *request, const shmb_model *guess);
/* Sets p->model or p->ht. A consumer has `timeout` seconds to appear, and then as long as it lives. Whatever the
 * outcome, the parts are yours again; it fails if they have changed since shmb_ask. With several writers, writer 0
 * waits, and if it succeeds the others call this too. */
SHMB_API shmb_status shmb_wait(shmb_producer *p, double timeout);
/* This writer's state now, without waiting; a dead consumer shows as SHMB_FAILED on writer 0. Several writers poll it
 * together, since a consumer reports a failure only on its own node. shmb_wait then gives that writer's outcome. */
SHMB_API int shmb_state(shmb_producer *p);
/* Removes everything that this writer made. Its parts and model are gone afterwards. */
SHMB_API void shmb_producer_close(shmb_producer *p);

/* ---- Consuming: attach, then for each round claim, join, check the parts, and reply or fail. ---- */

/* Every process waits up to `timeout` seconds for the metadata file to name a live producer. */
SHMB_API shmb_status shmb_attach(shmb_consumer *c, const char *path, double timeout);
/* One process with c->decides waits for a round later than the last one joined, and takes it. INFINITY waits on. */
SHMB_API shmb_status shmb_claim(shmb_consumer *c, double timeout, shmb_round *round);
/* Every process maps its node's parts. Headers and sizes are checked, in time that does not grow with the data. */
SHMB_API shmb_status shmb_join(shmb_consumer *c, const shmb_round *round);
/* One pass over a part: indices inside the box, in the promised order and distinct, and values finite. */
SHMB_API shmb_status shmb_check_part(shmb_consumer *c, const shmb_part *part);
/* Call it now and then while solving: it fails once the producer has died or withdrawn the round. */
SHMB_API shmb_status shmb_check_producer(shmb_consumer *c);
/* One process on each node hands the model back. The process that claimed the round goes last. */
SHMB_API shmb_status shmb_reply(shmb_consumer *c, const shmb_model *model);
/* Any process ends the round with a message. The claiming process calls it too, before it claims again. */
SHMB_API void shmb_fail(shmb_consumer *c, int proc, shmb_status status, const char *message);
SHMB_API void shmb_consumer_close(shmb_consumer *c);

/* The value of `name` in the round's request, up to the end of its line; or NULL. */
SHMB_API const char *shmb_setting(const shmb_round *round, const char *name) {
  size_t length = strlen(name);
  for (const char *line = round->request; *line; line += strcspn(line, "\n"), line += *line == '\n')
    if (!strncmp(line, name, length) && line[length] == ':') return line + length + 1 + strspn(line + length + 1, " ");
  return NULL;
}

/* ---- Entries, in any layout. For speed, read `coords` and `values` directly. ---- */

SHMB_API int shmb_is_dense(const shmb_part_header *info) { return info->storage >= SHMB_DENSE_C; }

/* Of a dense part: how many values lie between neighbours along `mode`. */
SHMB_API int64_t shmb_stride(const shmb_part *part, int mode) {
  int64_t stride = 1;
  for (int k = 0; k < (int)part->info.order; k++)
    if (part->info.storage == SHMB_DENSE_C ? k > mode : k < mode) stride *= part->info.stops[k] - part->info.starts[k];
  return stride;
}

SHMB_API int64_t shmb_index(const shmb_part *part, int mode, int64_t n) {
  if (shmb_is_dense(&part->info))
    return part->info.starts[mode] + n / shmb_stride(part, mode) % (part->info.stops[mode] - part->info.starts[mode]);
  int64_t at = mode * part->mode_stride + n * part->entry_stride;
  if (part->info.index_type == SHMB_I32) return ((const int32_t *)part->coords)[at];
  if (part->info.index_type == SHMB_U32) return ((const uint32_t *)part->coords)[at];
  return ((const int64_t *)part->coords)[at];
}

SHMB_API double shmb_value(const shmb_part *part, int64_t n) {
  return part->info.value_type == SHMB_F32 ? ((const float *)part->values)[n] : ((const double *)part->values)[n];
}

/* In a dense part the position says which cell it is, and `coordinate` is not read. */
SHMB_API void shmb_set_entry(const shmb_part *part, int64_t n, const int64_t *coordinate, double value) {
  for (int64_t k = 0, at = n * part->entry_stride; part->coords && k < part->info.order; k++, at += part->mode_stride) {
    if (part->info.index_type <= SHMB_U32) ((uint32_t *)part->coords)[at] = (uint32_t)coordinate[k];
    else ((int64_t *)part->coords)[at] = coordinate[k];
  }
  if (part->info.value_type == SHMB_F32) ((float *)part->values)[n] = (float)value;
  else ((double *)part->values)[n] = value;
}

SHMB_API int shmb_compare_(const shmb_part *part, int64_t n, const int64_t *coordinate) {
  for (int k = 0; k < (int)part->info.order; k++) {
    int mode = part->info.sorted ? part->info.sorted_by[k] : k;
    int64_t index = shmb_index(part, mode, n);
    if (index != coordinate[mode]) return index < coordinate[mode] ? -1 : 1;
  }
  return 0;
}

/* The position of the entry at `coordinate`, or -1. A sparse part is bisected if sorted, and otherwise scanned. */
SHMB_API int64_t shmb_find(const shmb_part *part, const int64_t *coordinate) {
  if (shmb_is_dense(&part->info)) {
    int64_t n = part->nnz ? 0 : -1;
    for (int k = 0; n >= 0 && k < (int)part->info.order; k++) {
      if (coordinate[k] < part->info.starts[k] || coordinate[k] >= part->info.stops[k]) return -1;
      n += (coordinate[k] - part->info.starts[k]) * shmb_stride(part, k);
    }
    return n;
  }
  for (int64_t low = 0, high = part->nnz; low < high;) {
    int64_t n = part->info.sorted ? low + (high - low) / 2 : low;
    int order = shmb_compare_(part, n, coordinate);
    if (!order) return n;
    if (order < 0 || !part->info.sorted) low = n + 1;
    else high = n;
  }
  return -1;
}

/* The value of a hierarchical Tucker model at a cell, whose indices count from 0. NaN if memory ran out. */
SHMB_API double shmb_ht_value(const shmb_ht_model *model, const int64_t *cell) {
  size_t places[2 * SHMB_MAX_MODES] = {0};
  for (int n = 0; n < model->count; n++) places[n + 1] = places[n] + (size_t)model->nodes[n].rank;
  double *rows = model->count ? (double *)calloc(places[model->count], sizeof *rows) : NULL;
  if (!rows) return NAN;
  for (int n = 0; n < model->count; n++) {
    const shmb_ht_node *node = &model->nodes[n];
    const double *basis = node->basis;
    if (node->left < 0) {
      memcpy(rows + places[n], basis + cell[node->first] * node->rank, sizeof *rows * (size_t)node->rank);
      continue;
    }
    for (size_t a = places[node->left]; a < places[node->left + 1]; a++)
      for (size_t b = places[node->right]; b < places[node->right + 1]; b++)
        for (size_t r = places[n]; r < places[n + 1]; r++) rows[r] += rows[a] * rows[b] * *basis++;
  }
  double value = rows[places[model->count - 1]];
  free(rows);
  return value;
}

/* ==== The rest is the implementation. ==== */

#define SHMB_TRY_(call)                     \
  do {                                      \
    shmb_status status_ = (call);           \
    if (status_ != SHMB_OK) return status_; \
  } while (0)

enum { SHMB_GETLK_ = 36, SHMB_SETLK_ = 37 }; /* F_OFD_*, which glibc shows only with _GNU_SOURCE */
enum { SHMB_MAX_LEASES_ = 4096 };

typedef struct {
  char text[320];
} shmb_text_;

__attribute__((format(printf, 3, 4))) SHMB_API shmb_status shmb_say_(char *error, shmb_status status,
                                                                     const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof(((shmb_producer *)0)->error), format, arguments);
  va_end(arguments);
  return status;
}

__attribute__((format(printf, 3, 4))) SHMB_API shmb_text_ shmb_path_(const char *run, uint32_t writer,
                                                                     const char *member, ...) {
  shmb_text_ path;
  int used = snprintf(path.text, sizeof path.text, "/dev/shm/shmbridge-%.32s-%" PRIu32 "-", run, writer);
  va_list arguments;
  va_start(arguments, member);
  vsnprintf(path.text + used, sizeof path.text - (size_t)used, member, arguments);
  va_end(arguments);
  return path;
}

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

/* Leases. A forked child would keep them alive, so their descriptors are listed (plus one) and closed there. */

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

/* Segments. */

SHMB_API int shmb_open_own_(const char *path, int flags) {
  struct stat status;
  int fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK, 0600);
  if (fd < 0) return -1;
  if (!fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
      !(flags & O_CREAT && fchmod(fd, 0600)))
    return fd;
  close(fd);
  errno = EACCES;
  return -1;
}

SHMB_API shmb_status shmb_reserve_(char *error, int fd, uint64_t size) {
  struct statvfs space;
  uint64_t spare = fstatvfs(fd, &space) || !space.f_blocks ? UINT64_MAX : (uint64_t)space.f_bavail * space.f_frsize;
  int code = size > spare ? ENOSPC : EINTR;
  while (code == EINTR) code = posix_fallocate(fd, 0, (off_t)size); /* or the first touch could be SIGBUS */
  if (!code) return SHMB_OK;
  return shmb_say_(error, SHMB_FAILURE,
                   "/dev/shm: %s: %" PRIu64 " bytes are needed and %" PRIu64
                   " are free; run `shmbridge clean`, or "
                   "enlarge it (docker run --shm-size=SIZE)",
                   strerror(code), size, spare);
}

SHMB_API shmb_header shmb_header_(const char *run, uint32_t writer, uint32_t kind, uint64_t size) {
  shmb_header header = {{0}, SHMB_VERSION, kind, size, {0}, writer, 0};
  memcpy(header.magic, "SHMBRIDG", 8);
  memcpy(header.run, run, 32);
  return header;
}

SHMB_API shmb_status shmb_expect_(char *error, const char *path, const shmb_header *found, shmb_header expected) {
  if (memcmp(found->magic, expected.magic, 8)) return shmb_say_(error, SHMB_BAD_INPUT, "%s: wrong magic number", path);
  if (found->version != SHMB_VERSION)
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected format version 1, found %" PRIu32, path, found->version);
  if (found->size != expected.size)
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected %" PRIu64 " bytes, found %" PRIu64, path, found->size,
                     expected.size);
  if (memcmp(found, &expected, offsetof(shmb_header, reserved)))
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: the header names another kind, run or writer", path);
  return SHMB_OK;
}

SHMB_API void shmb_unmap_(shmb_mapping_ *mapping) {
  if (mapping->start) munmap(mapping->start, mapping->size);
  mapping->start = NULL;
}

SHMB_API shmb_status shmb_mmap_(char *error, shmb_mapping_ *mapping, int fd, uint64_t size, int protection) {
  void *start = mmap(NULL, size, protection, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return shmb_say_(error, SHMB_FAILURE, "cannot map shared memory: %s", strerror(errno));
  mapping->start = (char *)start, mapping->size = size;
  return SHMB_OK;
}

SHMB_API shmb_status shmb_create_(char *error, shmb_mapping_ *mapping, shmb_text_ path, uint64_t size) {
  int fd = shmb_open_own_(path.text, O_RDWR | O_CREAT | O_EXCL);
  if (fd < 0) return shmb_say_(error, SHMB_FAILURE, "cannot create %s: %s", path.text, strerror(errno));
  shmb_status status = shmb_reserve_(error, fd, size);
  if (!status) status = shmb_mmap_(error, mapping, fd, size, PROT_READ | PROT_WRITE);
  if (status) unlink(path.text);
  close(fd);
  return status;
}

/* Maps a segment, and copies out its `header_size` first bytes, so that they cannot change once checked. */
SHMB_API shmb_status shmb_map_(char *error, shmb_mapping_ *mapping, const char *path, shmb_header expected,
                               void *header, size_t header_size) {
  struct stat file;
  shmb_status status;
  int fd = shmb_open_own_(path, O_RDONLY);
  if (fd < 0) return shmb_say_(error, SHMB_BAD_INPUT, "cannot open %s: %s", path, strerror(errno));
  if (fstat(fd, &file) || pread(fd, header, header_size, 0) != (ssize_t)header_size) {
    status = shmb_say_(error, SHMB_BAD_INPUT, "%s: expected at least %zu bytes", path, header_size);
  } else {
    expected.size = (uint64_t)file.st_size;
    status = shmb_expect_(error, path, (const shmb_header *)header, expected);
    if (!status) status = shmb_mmap_(error, mapping, fd, expected.size, PROT_READ);
  }
  close(fd);
  return status;
}

SHMB_API uint64_t shmb_align_(uint64_t offset) { return (offset + 63) / 64 * 64; }
SHMB_API uint64_t shmb_width_(uint32_t type) { return type <= SHMB_U32 || type == SHMB_F32 ? 4 : 8; }

SHMB_API int shmb_fits_(const shmb_mapping_ *mapping, uint64_t offset, uint64_t count, uint64_t width) {
  return offset && offset % 64 == 0 && offset <= mapping->size && count <= (mapping->size - offset) / width;
}

/* Calls `visit` with each of /dev/shm's names that is one of ours. */
typedef void shmb_visitor_(void *context, const char *path, const char *run, uint32_t writer, const char *member);

SHMB_API void shmb_list_(shmb_visitor_ *visit, void *context) {
  DIR *folder = opendir("/dev/shm");
  for (struct dirent *entry; folder && (entry = readdir(folder));) {
    char run[33], digits[10], member[81];
    if (sscanf(entry->d_name, "shmbridge-%32[0-9a-f]-%9[0-9]-%80[a-z0-9.-]", run, digits, member) != 3) continue;
    uint32_t writer = (uint32_t)strtoul(digits, NULL, 10);
    shmb_text_ path = shmb_path_(run, writer, "%s", member);
    if (strlen(run) == 32 && !strcmp(path.text + strlen("/dev/shm/"), entry->d_name))
      visit(context, path.text, run, writer, member);
  }
  if (folder) closedir(folder);
}

SHMB_API void shmb_remove_if_(void *prefix, const char *path, const char *run, uint32_t writer, const char *member) {
  (void)run, (void)writer;
  if (!strncmp(path, (const char *)prefix, strlen((const char *)prefix)) && strcmp(member, "control")) unlink(path);
}

SHMB_API void shmb_remove_members_(const char *run, uint32_t writer, const char *prefix) {
  shmb_text_ path = shmb_path_(run, writer, "%s", prefix);
  shmb_list_(shmb_remove_if_, path.text);
}

SHMB_API void shmb_sweep_one_(void *unused, const char *path, const char *run, uint32_t writer, const char *member) {
  shmb_text_ control = shmb_path_(run, writer, "control");
  struct stat status;
  int fd = shmb_open_own_(control.text, O_RDWR);
  (void)unused, (void)member;
  if (fd < 0) {
    if (errno == ENOENT && !lstat(path, &status) && status.st_uid == geteuid() && strcmp(path, control.text))
      unlink(path); /* an orphan */
    return;
  }
  if (shmb_lock_(fd, F_WRLCK, SHMB_USERS_BYTE) && shmb_is_at_(fd, control.text)) {
    shmb_remove_members_(run, writer, "");
    unlink(control.text);
  }
  close(fd);
}

/* The control record. */

SHMB_API void shmb_leave_(const shmb_lease_ *control) { shmb_lock_(control->fd, F_UNLCK, SHMB_MUTEX_BYTE); }

/* Takes the mutex and reads. SHMB_TIMEOUT means that a stopped process held it for `patience` seconds. */
SHMB_API shmb_status shmb_enter_(char *error, const char *run, const shmb_lease_ *control, shmb_control_record *record,
                                 double patience) {
  shmb_text_ path = shmb_path_(run, control->writer, "control");
  shmb_status status;
  if (!shmb_is_open_(control)) return shmb_say_(error, SHMB_BAD_INPUT, "the handle is not open in this process");
  for (double began = shmb_now_(); !shmb_lock_(control->fd, F_WRLCK, SHMB_MUTEX_BYTE);)
    if (!shmb_nap_(began, patience)) return shmb_say_(error, SHMB_TIMEOUT, "a stopped process holds %s", path.text);
  if (pread(control->fd, record, sizeof *record, 0) != (ssize_t)sizeof *record)
    status = shmb_say_(error, SHMB_BAD_INPUT, "%s: expected %zu bytes", path.text, sizeof *record);
  else
    status = shmb_expect_(error, path.text, &record->header,
                          shmb_header_(run, control->writer, SHMB_CONTROL, sizeof *record));
  if (!status && (record->state < SHMB_WRITING || record->state > SHMB_FAILED))
    status =
        shmb_say_(error, SHMB_BAD_INPUT, "%s: expected a state from 1 to 5, found %" PRIu32, path.text, record->state);
  if (status) shmb_leave_(control);
  return status;
}

/* Writes back all but `closed`, and releases the mutex. */
SHMB_API shmb_status shmb_commit_(char *error, const shmb_lease_ *control, const shmb_control_record *record) {
  const ssize_t head = offsetof(shmb_control_record, closed), rest = offsetof(shmb_control_record, round);
  const ssize_t tail = (ssize_t)sizeof *record - rest;
  int whole = pwrite(control->fd, (const char *)record + rest, (size_t)tail, rest) == tail &&
              pwrite(control->fd, record, (size_t)head, 0) == head;
  shmb_leave_(control);
  return whole ? SHMB_OK : shmb_say_(error, SHMB_FAILURE, "cannot write the state");
}

/* Parts and models. */

SHMB_API shmb_status shmb_check_shape_(char *error, int64_t order, const int64_t *shape, int64_t base) {
  int good = 1 <= order && order <= SHMB_MAX_MODES && -SHMB_MAX_INDEX < base && base < SHMB_MAX_INDEX;
  for (int k = 0; good && k < order; k++) good = 1 <= shape[k] && shape[k] <= SHMB_MAX_INDEX;
  return good ? SHMB_OK
              : shmb_say_(error, SHMB_BAD_INPUT, "expected 1 to 32 modes, with lengths and a base up to 2^62");
}

/* What is wrong with a part's header, or NULL. The record's shape has been checked. */
SHMB_API const char *shmb_part_fault_(const shmb_part_header *info, const shmb_control_record *record) {
  uint64_t seen = 0;
  double cells = 1;
  if (info->order != record->order || info->base != record->base) return "the order and base of the whole tensor";
  if (info->storage < SHMB_MODES_BY_NNZ || info->storage > SHMB_DENSE_FORTRAN) return "a storage from 1 to 4";
  if (!shmb_is_dense(info) && (info->index_type < SHMB_I32 || info->index_type > SHMB_U64))
    return "an index type from 1 to 4";
  if (info->value_type != SHMB_F32 && info->value_type != SHMB_F64) return "value type 5 or 6";
  for (uint32_t k = 0; k < info->order; k++) {
    if (info->starts[k] < info->base || info->stops[k] < info->starts[k] ||
        info->stops[k] > info->base + record->shape[k])
      return "a box inside the tensor";
    cells *= (double)(info->stops[k] - info->starts[k]);
    if (info->sorted_by[k] < info->order) seen |= UINT64_C(1) << info->sorted_by[k];
  }
  if (shmb_is_dense(info))
    return info->nnz >> 48 || (double)info->nnz != cells ? "a value for each cell, and under 2^48 cells" : NULL;
  if (info->sorted && seen != (UINT64_C(1) << info->order) - 1) return "each mode once in the sort order";
  return info->nnz >> 48 || (info->nnz && !((double)info->nnz <= cells)) ? "no more nonzeros than cells" : NULL;
}

/* The bytes of one entry's indices. */
SHMB_API uint64_t shmb_coords_width_(const shmb_part_header *info) {
  return shmb_is_dense(info) ? 0 : info->order * shmb_width_(info->index_type);
}

SHMB_API int shmb_overlap_(const shmb_part_header *a, const shmb_part_header *b) {
  for (uint32_t k = 0; k < a->order; k++)
    if ((a->starts[k] > b->starts[k] ? a : b)->starts[k] >= (a->stops[k] < b->stops[k] ? a : b)->stops[k]) return 0;
  return 1;
}

/* Takes over the mapping in `part`, whose header has been checked. */
SHMB_API shmb_status shmb_append_(char *error, shmb_part **parts, int *count, shmb_part part) {
  int interleaved = part.info.storage == SHMB_NNZ_BY_MODES, other = 0;
  while (other < *count && !shmb_overlap_(&(*parts)[other].info, &part.info)) other++;
  shmb_part *grown = other < *count ? NULL : (shmb_part *)realloc(*parts, sizeof part * (size_t)(*count + 1));
  if (!grown) {
    shmb_unmap_(&part.mapping_);
    return other < *count ? shmb_say_(error, SHMB_BAD_INPUT, "boxes %d and %d overlap", other, *count)
                          : shmb_say_(error, SHMB_FAILURE, "out of memory");
  }
  part.nnz = (int64_t)part.info.nnz;
  part.coords = shmb_is_dense(&part.info) ? NULL : part.mapping_.start + part.info.coords_offset;
  part.values = part.mapping_.start + part.info.values_offset;
  part.mode_stride = interleaved ? 1 : part.nnz, part.entry_stride = interleaved ? part.info.order : 1;
  (*parts = grown)[(*count)++] = part;
  return SHMB_OK;
}

SHMB_API void shmb_free_parts_(shmb_part **parts, int *count) {
  while (*count) shmb_unmap_(&(*parts)[--*count].mapping_);
  free(*parts);
  *parts = NULL;
}

SHMB_API shmb_status shmb_check_model_(char *error, const shmb_model *model, int64_t order, const int64_t *shape) {
  int good = model->order == order && model->weights && 1 <= model->rank && model->rank <= INT32_MAX;
  for (int k = 0; good && k < order; k++) good = model->factors[k] && model->shape[k] == shape[k];
  if (!good)
    return shmb_say_(error, SHMB_BAD_INPUT, "expected a model with weights, and factors of the tensor's shape");
  for (int k = -1; k < order; k++)
    for (int64_t i = 0; i < (k < 0 ? 1 : shape[k]) * model->rank; i++)
      if (!isfinite((k < 0 ? model->weights : model->factors[k])[i]))
        return shmb_say_(error, SHMB_BAD_INPUT, "a model's weights and factors must be finite");
  return SHMB_OK;
}

SHMB_API shmb_status shmb_write_model_(char *error, shmb_text_ path, shmb_header common, const shmb_model *model) {
  shmb_array_entry entries[SHMB_MAX_MODES + 2];
  const void *sources[SHMB_MAX_MODES + 2];
  uint64_t sizes[SHMB_MAX_MODES + 2], rank = (uint64_t)model->rank;
  shmb_model_header header = {common, 1, (uint32_t)model->order + 1 + (model->report != NULL)};
  shmb_mapping_ mapping = {NULL, 0};
  memset(entries, 0, sizeof entries);
  header.header.size = sizeof header + header.arrays * sizeof *entries;
  for (int a = 0; a < (int)header.arrays; a++) {
    shmb_array_entry *entry = &entries[a];
    entry->type = SHMB_F64, entry->dimensions = 1;
    if (a < model->order) {
      snprintf(entry->name, sizeof entry->name, "factor_%d", a);
      entry->dimensions = 2, entry->shape[0] = (uint64_t)model->shape[a], entry->shape[1] = rank;
      sources[a] = model->factors[a], sizes[a] = entry->shape[0] * rank * 8;
    } else if (a == model->order) {
      strcpy(entry->name, "weights");
      entry->shape[0] = rank, sources[a] = model->weights, sizes[a] = rank * 8;
    } else {
      strcpy(entry->name, "report");
      entry->type = SHMB_U8, entry->shape[0] = sizes[a] = model->report_size, sources[a] = model->report;
    }
    entry->offset = shmb_align_(header.header.size);
    header.header.size = entry->offset + sizes[a];
  }
  SHMB_TRY_(shmb_create_(error, &mapping, path, header.header.size));
  memcpy(mapping.start, &header, sizeof header);
  memcpy(mapping.start + sizeof header, entries, header.arrays * sizeof *entries);
  for (uint32_t a = 0; a < header.arrays; a++) memcpy(mapping.start + entries[a].offset, sources[a], sizes[a]);
  shmb_unmap_(&mapping);
  return SHMB_OK;
}

/* Returns 0 if the entry is one that we need, and is malformed. */
SHMB_API int shmb_read_array_(shmb_model *model, const shmb_mapping_ *mapping, shmb_array_entry entry) {
  char name[25] = {0}, digits[3], extra;
  memcpy(name, entry.name, 24);
  if (!strcmp(name, "report")) {
    if (entry.type != SHMB_U8 || !shmb_fits_(mapping, entry.offset, entry.shape[0], 1)) return 0;
    model->report = mapping->start + entry.offset, model->report_size = entry.shape[0];
    return 1;
  }
  int mode = sscanf(name, "factor_%2[0-9]%c", digits, &extra) == 1 ? atoi(digits) : -1;
  if (mode < 0 && strcmp(name, "weights")) return 1;
  uint64_t rows = mode < 0 ? 1 : entry.shape[0], rank = entry.shape[mode >= 0];
  if (mode >= SHMB_MAX_MODES || entry.type != SHMB_F64 || entry.dimensions != (mode < 0 ? 1u : 2u) || !rank ||
      rank > INT32_MAX || (model->rank && (uint64_t)model->rank != rank) ||
      !shmb_fits_(mapping, entry.offset, rows, 8 * rank))
    return 0;
  *(mode < 0 ? &model->weights : &model->factors[mode]) = (const double *)(const void *)(mapping->start + entry.offset);
  model->rank = (int64_t)rank;
  if (mode >= 0) model->shape[mode] = (int64_t)rows, model->order++;
  return 1;
}

/* Appends the node over these modes to the model, after its children. Returns its place, or -1 if any is malformed. */
SHMB_API int shmb_read_node_(shmb_ht_model *model, const shmb_mapping_ *mapping, uint32_t arrays, const int64_t *shape,
                             int first, int last) {
  shmb_ht_node node = {first, last, -1, -1, 0, NULL};
  uint64_t lengths[2] = {(uint64_t)shape[first], 1};
  shmb_array_entry entry;
  char name[40];
  snprintf(name, sizeof name, "leaf_%d", first);
  if (first < last) {
    if ((node.left = shmb_read_node_(model, mapping, arrays, shape, first, (first + last) / 2)) < 0) return -1;
    if ((node.right = shmb_read_node_(model, mapping, arrays, shape, (first + last) / 2 + 1, last)) < 0) return -1;
    lengths[0] = (uint64_t)model->nodes[node.left].rank, lengths[1] = (uint64_t)model->nodes[node.right].rank;
    snprintf(name, sizeof name, "transfer_%d_%d", first, last);
  }
  for (uint32_t a = 0, axes = first < last ? 3 : 2; a < arrays; a++) {
    memcpy(&entry, mapping->start + sizeof(shmb_model_header) + a * sizeof entry, sizeof entry);
    if (strncmp(entry.name, name, sizeof entry.name)) continue;
    uint64_t rank = entry.shape[axes - 1];
    if (entry.type != SHMB_F64 || entry.dimensions != axes || entry.shape[0] != lengths[0] ||
        (axes == 3 && entry.shape[1] != lengths[1]) || !rank || rank > INT32_MAX ||
        !shmb_fits_(mapping, entry.offset, lengths[0] * lengths[1], 8 * rank))
      break;
    node.rank = (int64_t)rank, node.basis = (const double *)(const void *)(mapping->start + entry.offset);
    model->nodes[model->count] = node;
    return model->count++;
  }
  return -1;
}

/* `ht` is NULL where only a CP model will do. */
SHMB_API shmb_status shmb_read_model_(char *error, shmb_model *model, shmb_ht_model *ht, shmb_mapping_ *mapping,
                                      shmb_text_ path, shmb_header expected, const shmb_control_record *record) {
  shmb_model_header header;
  shmb_array_entry entry;
  shmb_unmap_(mapping);
  memset(model, 0, sizeof *model);
  SHMB_TRY_(shmb_check_shape_(error, record->order, record->shape, record->base));
  SHMB_TRY_(shmb_map_(error, mapping, path.text, expected, &header, sizeof header));
  if (ht) ht->count = 0;
  if ((header.family != 1 && !(ht && header.family == 2)) || header.arrays > 1024 ||
      sizeof header + header.arrays * sizeof entry > mapping->size)
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected a model of a known family with at most 1,024 arrays",
                     path.text);
  for (uint32_t a = 0; a < header.arrays; a++) {
    memcpy(&entry, mapping->start + sizeof header + a * sizeof entry, sizeof entry);
    if (!shmb_read_array_(model, mapping, entry))
      return shmb_say_(error, SHMB_BAD_INPUT, "%s: array %" PRIu32 " has the wrong type, shape or place", path.text, a);
  }
  if (header.family == 1) return shmb_check_model_(error, model, record->order, record->shape);
  int root = shmb_read_node_(ht, mapping, header.arrays, record->shape, 0, (int)record->order - 1);
  if (root >= 0 && ht->nodes[root].rank == 1) return SHMB_OK;
  ht->count = 0;
  return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected a basis of the right shape for each node", path.text);
}

/* The metadata file. */

/* Returns how many of the first three lines were understood. */
SHMB_API int shmb_first_lines_(int fd, int *version, char *run, int *writers) {
  char text[128] = {0}, digits[2][10] = {"", ""};
  if (pread(fd, text, sizeof text - 1, 0) < 0) return 0;
  int lines = sscanf(text, "shmbridge: %9[0-9] run: \"%32[0-9a-f]\" writers: %9[0-9]", digits[0], run, digits[1]);
  *version = atoi(digits[0]), *writers = atoi(digits[1]);
  return lines >= 2 && strlen(run) == 32 ? lines : 0;
}

SHMB_API int shmb_alive_here_(const char *run) {
  shmb_text_ path = shmb_path_(run, 0, "control");
  int fd = shmb_open_own_(path.text, O_RDONLY), alive = fd >= 0 && shmb_is_held_(fd, SHMB_OWNER_BYTE);
  if (fd >= 0) close(fd);
  return alive;
}

/* Moves the draft to `path`, unless a live run's file, or a file that is not metadata, is there. */
SHMB_API shmb_status shmb_install_(shmb_producer *p, const char *draft, const char *path) {
  for (int attempt = 0; attempt < 100; attempt++) {
    char run[33];
    int version, writers, moved = 0;
    const char *refusal = NULL;
    if (!link(draft, path)) return SHMB_OK;
    int no_links = errno == EPERM || errno == EOPNOTSUPP;
    if (errno != EEXIST && !no_links) break;
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno != ENOENT) break;
    if (fd < 0) moved = no_links && !rename(draft, path);
    else if (!shmb_first_lines_(fd, &version, run, &writers)) refusal = "exists and is not shmbridge metadata";
    else if ((strcmp(run, p->run) && (shmb_is_held_(fd, 0) || shmb_alive_here_(run))) ||
             (!shmb_lock_(fd, F_WRLCK, 1) && (errno == EAGAIN || errno == EACCES)))
      refusal = "belongs to a producer that is still running";
    else moved = shmb_is_at_(fd, path) && !rename(draft, path);
    if (fd >= 0) close(fd);
    if (refusal) return shmb_say_(p->error, SHMB_BAD_INPUT, "%s %s; choose another name", path, refusal);
    if (moved) return SHMB_OK;
  }
  return shmb_say_(p->error, SHMB_BAD_INPUT, "cannot write %s: %s", path, strerror(errno));
}

SHMB_API void shmb_remove_metadata_(shmb_producer *p) {
  if (p->metadata_.slot && p->path_ && shmb_is_at_(p->metadata_.fd, p->path_)) unlink(p->path_);
}

/* The producer. */

SHMB_API shmb_status shmb_producer_open(shmb_producer *p, const char *run, int writer) {
  unsigned char random[16];
  shmb_control_record record;
  memset(p, 0, sizeof *p);
  if (writer < 0 || writer >= SHMB_MAX_PARTS ||
      (run ? strlen(run) != 32 || strspn(run, "0123456789abcdef") != 32 : writer))
    return shmb_say_(p->error, SHMB_BAD_INPUT, "writers run from 0 to 65,535, and all but 0 need writer 0's run id");
  if (run) memcpy(p->run, run, 32);
  else if (getentropy(random, sizeof random)) return shmb_say_(p->error, SHMB_FAILURE, "cannot draw a run id");
  for (int i = 0; !run && i < 16; i++) snprintf(p->run + 2 * i, 3, "%02x", random[i]);
  shmb_list_(shmb_sweep_one_, NULL);

  shmb_text_ path = shmb_path_(p->run, p->control_.writer = (uint32_t)writer, "control");
  for (double began = shmb_now_();; shmb_drop_(&p->control_)) { /* a sweeper can take it before it is locked */
    int opened = shmb_hold_(&p->control_, shmb_open_own_(path.text, O_RDWR | O_CREAT | O_EXCL)), code = errno;
    if (opened && shmb_lock_(p->control_.fd, F_RDLCK, SHMB_USERS_BYTE) && shmb_is_at_(p->control_.fd, path.text) &&
        shmb_lock_(p->control_.fd, F_WRLCK, SHMB_OWNER_BYTE))
      break;
    if ((!opened && code != EEXIST) || !shmb_nap_(began, 10))
      return shmb_say_(p->error, SHMB_FAILURE, "cannot create %s: %s", path.text, strerror(code));
  }
  p->pid_ = getpid();
  memset(&record, 0, sizeof record);
  record.header = shmb_header_(p->run, p->control_.writer, SHMB_CONTROL, sizeof record);
  record.state = SHMB_WRITING, record.created = time(NULL);
  SHMB_TRY_(shmb_reserve_(p->error, p->control_.fd, sizeof record));
  return shmb_commit_(p->error, &p->control_, &record);
}

/* Returns to WRITING, and keeps the mutex. */
SHMB_API shmb_status shmb_take_back_(shmb_producer *p, shmb_control_record *record) {
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, record, INFINITY));
  if (record->state == SHMB_RUNNING && shmb_is_held_(p->control_.fd, SHMB_CLAIM_BYTE)) {
    shmb_leave_(&p->control_);
    return shmb_say_(p->error, SHMB_BAD_INPUT, "a consumer is working on this round; wait for it first");
  }
  record->state = SHMB_WRITING;
  return SHMB_OK;
}

SHMB_API void shmb_drop_models_(shmb_producer *p) {
  shmb_unmap_(&p->model_mapping_);
  memset(&p->model, 0, sizeof p->model), p->ht.count = 0;
  shmb_remove_members_(p->run, p->control_.writer, "result-");
}

SHMB_API shmb_status shmb_begin_parts(shmb_producer *p, int order, const int64_t *shape, shmb_layout layout) {
  shmb_control_record record;
  shmb_part_header *info = &p->layout_;
  SHMB_TRY_(shmb_check_shape_(p->error, order, shape, layout.base));
  SHMB_TRY_(shmb_take_back_(p, &record));
  record.generation++, record.parts = 0, record.order = (uint32_t)order, record.base = layout.base;
  memcpy(record.shape, shape, sizeof *shape * (size_t)order);
  SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
  shmb_drop_models_(p);
  shmb_free_parts_(&p->parts, &p->part_count);
  shmb_remove_members_(p->run, p->control_.writer, "part-");
  memset(info, 0, sizeof *info);
  info->index_type = (uint32_t)layout.index_type, info->value_type = (uint32_t)layout.value_type;
  info->storage = (uint32_t)layout.storage, info->order = record.order, info->base = layout.base;
  if ((info->sorted = layout.sorted_by != NULL)) memcpy(info->sorted_by, layout.sorted_by, (size_t)order);
  return SHMB_OK;
}

SHMB_API shmb_status shmb_add_part(shmb_producer *p, const int64_t *starts, const int64_t *stops, int64_t nnz) {
  shmb_control_record record;
  shmb_part part;
  shmb_part_header *info = &part.info;
  memset(&part, 0, sizeof part);
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
  shmb_leave_(&p->control_);
  *info = p->layout_, info->nnz = (uint64_t)nnz;
  memcpy(info->starts, starts, sizeof *starts * info->order), memcpy(info->stops, stops, sizeof *stops * info->order);
  const char *fault = !info->order || record.state != SHMB_WRITING ? "shmb_begin_parts first"
                      : p->part_count == SHMB_MAX_PARTS            ? "at most 65,536 parts"
                                                                   : shmb_part_fault_(info, &record);
  int64_t lowest = info->index_type == SHMB_I32 ? INT32_MIN : info->index_type == SHMB_I64 ? INT64_MIN : 0;
  int64_t highest = info->index_type == SHMB_I32 ? INT32_MAX : info->index_type == SHMB_U32 ? UINT32_MAX : INT64_MAX;
  for (uint32_t k = 0; !fault && nnz && !shmb_is_dense(info) && k < info->order; k++)
    if (starts[k] < lowest || stops[k] - 1 > highest) fault = "an index type that can hold the box's indices";
  if (fault) return shmb_say_(p->error, SHMB_BAD_INPUT, "part %d: expected %s", p->part_count, fault);

  info->coords_offset = shmb_align_(sizeof *info);
  info->values_offset = shmb_align_(info->coords_offset + info->nnz * shmb_coords_width_(info));
  uint64_t size = info->values_offset + info->nnz * shmb_width_(info->value_type);
  info->header = shmb_header_(p->run, p->control_.writer, SHMB_PART, size);
  shmb_text_ path = shmb_path_(p->run, p->control_.writer, "part-%" PRIu64 "-%d", record.generation, p->part_count);
  SHMB_TRY_(shmb_create_(p->error, &part.mapping_, path, size));
  memcpy(part.mapping_.start, info, sizeof *info);
  shmb_status status = shmb_append_(p->error, &p->parts, &p->part_count, part);
  if (status) return unlink(path.text), status;
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
  record.parts = (uint32_t)p->part_count;
  return shmb_commit_(p->error, &p->control_, &record);
}

SHMB_API shmb_status shmb_add_dense_part(shmb_producer *p, const int64_t *starts, const int64_t *stops) {
  double cells = 1;
  for (uint32_t k = 0; k < p->layout_.order; k++) cells *= (double)stops[k] - (double)starts[k];
  if (!shmb_is_dense(&p->layout_)) return shmb_say_(p->error, SHMB_BAD_INPUT, "expected a layout with dense storage");
  return shmb_add_part(p, starts, stops, 0 <= cells && cells < 1e18 ? (int64_t)cells : -1);
}

/* The host on the first line, then the metadata's line for each part. */
SHMB_API const char *shmb_describe(shmb_producer *p) {
  shmb_control_record record;
  char host[256] = {0};
  size_t size;
  free(p->description_);
  p->description_ = NULL;
  if (shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY)) return NULL;
  shmb_leave_(&p->control_);
  FILE *text = open_memstream(&p->description_, &size);
  if (!text) return NULL;
  gethostname(host, sizeof host - 1);
  for (char *c = host; *c; c++)
    if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\') *c = '_';
  fprintf(text, "\"%s\"\n", host);
  for (int n = 0; n < p->part_count; n++) {
    const shmb_part_header *info = &p->parts[n].info;
    shmb_text_ path = shmb_path_(p->run, p->control_.writer, "part-%" PRIu64 "-%d", record.generation, n);
    fprintf(text, "- {host: \"%s\", segment: %s, box: [", host, path.text + strlen("/dev/shm/"));
    for (uint32_t k = 0; k < info->order; k++)
      fprintf(text, "%s[%" PRId64 ", %" PRId64 "]", k ? ", " : "", info->starts[k], info->stops[k]);
    fprintf(text, "], nnz: %" PRIu64 "}\n", info->nnz);
  }
  return fclose(text) ? NULL : p->description_;
}

SHMB_API int shmb_print_metadata_(int fd, const shmb_control_record *record, int writers, const char *const *texts) {
  int bad = dprintf(fd, "shmbridge: %d\nrun: \"%.32s\"\nwriters: %d\nhosts: [", SHMB_VERSION, record->header.run,
                    writers) < 0;
  for (int w = 0; w < writers; w++)
    bad |= dprintf(fd, "%s%.*s", w ? ", " : "", (int)strcspn(texts[w], "\n"), texts[w]) < 0;
  bad |= dprintf(fd, "]\ngeneration: %" PRIu64 "\nshape: [", record->generation) < 0;
  for (uint32_t k = 0; k < record->order; k++) bad |= dprintf(fd, "%s%" PRId64, k ? ", " : "", record->shape[k]) < 0;
  bad |= dprintf(fd, "]\nbase: %" PRId64 "\nparts:\n", record->base) < 0;
  for (int w = 0; w < writers; w++) bad |= dprintf(fd, "%s", strchr(texts[w], '\n') + 1) < 0;
  return !bad && !fsync(fd);
}

SHMB_API shmb_status shmb_publish(shmb_producer *p, const char *path, int writers, const char *const *descriptions) {
  shmb_control_record record;
  shmb_lease_ file = {0, NULL, 0, 0};
  char draft[4200];
  const char *own = descriptions ? NULL : shmb_describe(p);
  int good = !p->control_.writer && 1 <= writers && writers <= (descriptions ? SHMB_MAX_PARTS : 1), parts = 0;
  if (!descriptions) descriptions = &own;
  for (int w = 0; good && w < writers; w++)
    if ((good = descriptions[w] && strchr(descriptions[w], '\n'))) parts += strchr(descriptions[w], '\n')[1] != 0;
  if (!good || !parts || strlen(path) > 4096)
    return shmb_say_(p->error, SHMB_BAD_INPUT, "writer 0 publishes, with a description of each writer and some part");
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
  shmb_leave_(&p->control_);
  SHMB_TRY_(shmb_check_shape_(p->error, record.order, record.shape, record.base));

  shmb_status status;
  snprintf(draft, sizeof draft, "%s.%.8s.tmp", path, p->run);
  if (shmb_hold_(&file, shmb_open_own_(draft, O_RDWR | O_CREAT | O_EXCL)) &&
      shmb_print_metadata_(file.fd, &record, writers, descriptions)) {
    shmb_lock_(file.fd, F_WRLCK, 0); /* tells other nodes that we live, where the file system has locks */
    status = shmb_install_(p, draft, path);
  } else {
    status = shmb_say_(p->error, SHMB_BAD_INPUT, "cannot write %s: %s", path, strerror(errno));
  }
  if (file.slot) unlink(draft);
  if (status) return shmb_drop_(&file), status;
  shmb_remove_metadata_(p); /* an earlier file under another name */
  shmb_drop_(&p->metadata_);
  free(p->path_);
  p->metadata_ = file, p->path_ = realpath(path, NULL);
  return SHMB_OK;
}

/* Four chains, so that their multiplications overlap. */
SHMB_API uint64_t shmb_checksum_(const shmb_producer *p) {
  uint64_t sums[4] = {0, 0, 0, 0};
  for (int n = 0; n < p->part_count; n++) {
    const shmb_mapping_ part = p->parts[n].mapping_;
    for (size_t at = 0; at < part.size; at += sizeof sums) {
      uint64_t words[4] = {0, 0, 0, 0};
      if (part.size - at >= sizeof words) memcpy(words, part.start + at, sizeof words);
      else memcpy(words, part.start + at, part.size - at);
      for (int k = 0; k < 4; k++) {
        sums[k] = (sums[k] ^ words[k]) * UINT64_C(0x9E3779B97F4A7C15);
        sums[k] ^= sums[k] >> 32;
      }
    }
  }
  return sums[0] + 3 * sums[1] + 5 * sums[2] + 7 * sums[3];
}

SHMB_API shmb_status shmb_ask(shmb_producer *p, const char *request, const shmb_model *guess) {
  shmb_control_record record;
  SHMB_TRY_(shmb_take_back_(p, &record));
  record.round++; /* even if the rest fails, so that the writers stay in step */
  SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
  if (!request) request = "";
  if (p->control_.writer) guess = NULL;
  else if (!p->metadata_.slot) return shmb_say_(p->error, SHMB_BAD_INPUT, "call shmb_publish before shmb_ask");
  if (strlen(request) >= sizeof record.request) return shmb_say_(p->error, SHMB_BAD_INPUT, "the request is too long");
  shmb_remove_members_(p->run, p->control_.writer, "guess-");
  if (guess) { /* before p->model goes, since that may be the guess */
    SHMB_TRY_(shmb_check_model_(p->error, guess, record.order, record.shape));
    SHMB_TRY_(shmb_write_model_(p->error, shmb_path_(p->run, 0, "guess-%" PRIu64, record.round),
                                shmb_header_(p->run, 0, SHMB_MODEL, 0), guess));
  }
  shmb_drop_models_(p);
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
  record.state = SHMB_READY, record.has_guess = guess != NULL;
  memset(record.request, 0, sizeof record.request);
  memcpy(record.request, request, strlen(request));
  SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
  p->checksum_ = shmb_checksum_(p); /* while the consumer begins */
  return SHMB_OK;
}

SHMB_API int shmb_state(shmb_producer *p) {
  shmb_control_record record;
  if (shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY)) return SHMB_FAILED;
  int died = record.state == SHMB_RUNNING && !p->control_.writer && !shmb_is_held_(p->control_.fd, SHMB_CLAIM_BYTE);
  shmb_leave_(&p->control_);
  return died ? SHMB_FAILED : (int)record.state;
}

SHMB_API shmb_status shmb_wait(shmb_producer *p, double timeout) {
  shmb_control_record record;
  shmb_status status = SHMB_OK;
  const int has_changed = !p->model_mapping_.start && p->checksum_ != shmb_checksum_(p);
  for (double began = shmb_now_(); !status; shmb_nap_(began, INFINITY)) {
    SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
    if (record.state == SHMB_DONE) {
      shmb_leave_(&p->control_);
      if (has_changed)
        return shmb_say_(p->error, SHMB_BAD_INPUT, "the parts changed after shmb_ask; leave them until shmb_wait");
      return shmb_read_model_(p->error, &p->model, &p->ht, &p->model_mapping_,
                              shmb_path_(p->run, record.result_writer, "result-%" PRIu64, record.ticket),
                              shmb_header_(p->run, record.result_writer, SHMB_MODEL, 0), &record);
    }
    if (record.state == SHMB_FAILED)
      status = shmb_say_(p->error, record.fault == SHMB_BAD_INPUT ? SHMB_BAD_INPUT : SHMB_FAILURE,
                         "consumer proc %" PRId32 " failed: %.1024s", record.failed_proc, record.message);
    else if (record.state == SHMB_WRITING || p->control_.writer)
      status = shmb_say_(p->error, SHMB_BAD_INPUT, "call shmb_ask first, and wait on writer 0 before the others");
    else if (record.state == SHMB_RUNNING && !shmb_is_held_(p->control_.fd, SHMB_CLAIM_BYTE))
      status = shmb_say_(p->error, SHMB_FAILURE, "the consumer failed: it was killed, or exited, before it replied");
    else if (record.state == SHMB_READY && !(shmb_now_() - began < timeout))
      status = shmb_say_(p->error, SHMB_TIMEOUT, "no consumer attached to %s within %g s", p->path_, timeout);
    if (status) {
      record.state = SHMB_WRITING;
      SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
    }
    shmb_leave_(&p->control_);
  }
  return status;
}

SHMB_API void shmb_producer_close(shmb_producer *p) {
  const uint32_t closed = 1;
  if (p->pid_ == getpid()) { /* a forked child owns nothing */
    shmb_text_ control = shmb_path_(p->run, p->control_.writer, "control");
    shmb_remove_metadata_(p);
    if (shmb_is_open_(&p->control_)) /* without the mutex, which a stopped consumer may hold */
      (void)!pwrite(p->control_.fd, &closed, sizeof closed, offsetof(shmb_control_record, closed));
    shmb_lock_(p->control_.fd, F_UNLCK, SHMB_OWNER_BYTE); /* first, so that a late consumer removes its own result */
    shmb_remove_members_(p->run, p->control_.writer, "");
    unlink(control.text);
  }
  shmb_drop_(&p->metadata_), shmb_drop_(&p->control_);
  shmb_unmap_(&p->model_mapping_);
  shmb_free_parts_(&p->parts, &p->part_count);
  free(p->path_), free(p->description_);
  p->path_ = p->description_ = NULL, p->pid_ = 0;
}

/* The consumer. */

SHMB_API void shmb_consumer_close(shmb_consumer *c) {
  while (c->writers_here) shmb_drop_(&c->controls_[--c->writers_here]);
  free(c->controls_);
  c->controls_ = NULL, c->decides = 0;
  shmb_unmap_(&c->guess_mapping_);
  shmb_free_parts_(&c->parts, &c->part_count);
}

/* Takes the users lease on every writer of this node, in order. */
SHMB_API shmb_status shmb_open_controls_(shmb_consumer *c) {
  if (!(c->controls_ = (shmb_lease_ *)calloc((size_t)c->writers, sizeof *c->controls_)))
    return shmb_say_(c->error, SHMB_FAILURE, "out of memory");
  c->node = c->writers;
  for (int writer = 0; writer < c->writers; writer++) {
    shmb_lease_ *control = &c->controls_[c->writers_here];
    shmb_text_ path = shmb_path_(c->run, control->writer = (uint32_t)writer, "control");
    if (!shmb_hold_(control, shmb_open_own_(path.text, O_RDWR))) {
      if (errno != ENOENT) return shmb_say_(c->error, SHMB_BAD_INPUT, "cannot open %s: %s", path.text, strerror(errno));
    } else if (!shmb_is_held_(control->fd, SHMB_OWNER_BYTE) || /* a lease on a dead run would hinder its sweep */
               (shmb_lock_(control->fd, F_RDLCK, SHMB_USERS_BYTE) && shmb_is_at_(control->fd, path.text))) {
      if (!c->writers_here++) c->node = writer, c->decides = !writer;
    } else {
      shmb_drop_(control);
    }
  }
  return SHMB_OK;
}

SHMB_API shmb_status shmb_attach(shmb_consumer *c, const char *path, double timeout) {
  const char *why = "it does not exist yet";
  double began = shmb_now_();
  memset(c, 0, sizeof *c);
  do {
    int version = 0, fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == ENOENT) continue;
    if (fd < 0) return shmb_say_(c->error, SHMB_BAD_INPUT, "cannot open %s: %s", path, strerror(errno));
    int lines = shmb_first_lines_(fd, &version, c->run, &c->writers), held = shmb_is_held_(fd, 0);
    close(fd);
    if (lines && version != SHMB_VERSION)
      return shmb_say_(c->error, SHMB_BAD_INPUT, "%s: expected format version 1, found %d", path, version);
    if (lines != 3 || c->writers < 1 || c->writers > SHMB_MAX_PARTS)
      return shmb_say_(c->error, SHMB_BAD_INPUT, "%s is not shmbridge metadata", path);
    SHMB_TRY_(shmb_open_controls_(c));
    if (c->writers_here ? shmb_is_held_(c->controls_[0].fd, SHMB_OWNER_BYTE) : held) return SHMB_OK;
    shmb_consumer_close(c);
    why = "it was left by a run that has ended";
  } while (shmb_nap_(began, timeout));
  return shmb_say_(c->error, SHMB_TIMEOUT, "no producer published %s within %g s: %s", path, timeout, why);
}

/* As shmb_enter_, but it fails, without the mutex, if the writer has gone. */
SHMB_API shmb_status shmb_enter_live_(shmb_consumer *c, const shmb_lease_ *control, shmb_control_record *record,
                                      double patience) {
  int alive = shmb_is_held_(control->fd, SHMB_OWNER_BYTE);
  shmb_status status = shmb_enter_(c->error, c->run, control, record, patience);
  if (status && (alive || status != SHMB_TIMEOUT)) return status;
  if (!status && alive && !record->closed) return SHMB_OK;
  shmb_leave_(control);
  return !status && record->closed ? shmb_say_(c->error, SHMB_CLOSED, "the producer closed the tensor")
                                   : shmb_say_(c->error, SHMB_FAILURE, "the producer died");
}

/* Releases the mutex if the round is no longer ours. */
SHMB_API shmb_status shmb_require_running_(shmb_consumer *c, const shmb_lease_ *control,
                                           const shmb_control_record *record) {
  if (record->ticket == c->round.ticket && record->state == SHMB_RUNNING) return SHMB_OK;
  shmb_leave_(control);
  if (record->ticket == c->round.ticket && record->state == SHMB_FAILED)
    return shmb_say_(c->error, SHMB_FAILURE, "%.1024s", record->message);
  return shmb_say_(c->error, SHMB_FAILURE, "the producer withdrew round %" PRIu64, c->round.number);
}

SHMB_API shmb_status shmb_claim(shmb_consumer *c, double timeout, shmb_round *round) {
  shmb_control_record record;
  double began = shmb_now_();
  memset(round, 0, sizeof *round);
  if (!c->decides)
    return shmb_say_(c->error, SHMB_BAD_INPUT, "the producer's first segments are on another node, or were removed");
  do {
    shmb_status status = shmb_enter_live_(c, c->controls_, &record, 0.5);
    if (status == SHMB_TIMEOUT) continue;
    SHMB_TRY_(status);
    if (record.state != SHMB_WRITING && record.state != SHMB_DONE && record.round > c->round.number &&
        shmb_lock_(c->controls_->fd, F_WRLCK, SHMB_CLAIM_BYTE)) {
      record.state = SHMB_RUNNING;
      round->number = record.round, round->ticket = ++record.ticket, round->generation = record.generation;
      round->has_guess = record.has_guess;
      memcpy(round->run, c->run, sizeof c->run), memcpy(round->request, record.request, sizeof record.request);
      c->round = *round;
      return shmb_commit_(c->error, c->controls_, &record);
    }
    shmb_leave_(c->controls_);
  } while (shmb_nap_(began, timeout));
  return shmb_say_(c->error, SHMB_TIMEOUT, "no round was on offer within %g s", timeout);
}

SHMB_API shmb_status shmb_map_part_(shmb_consumer *c, const shmb_control_record *record, uint32_t number) {
  shmb_part part;
  const shmb_part_header *info = &part.info;
  uint32_t writer = record->header.writer;
  shmb_text_ path = shmb_path_(c->run, writer, "part-%" PRIu64 "-%" PRIu32, record->generation, number);
  memset(&part, 0, sizeof part);
  SHMB_TRY_(shmb_map_(c->error, &part.mapping_, path.text, shmb_header_(c->run, writer, SHMB_PART, 0), &part.info,
                      sizeof part.info));
  const char *fault = shmb_part_fault_(info, record);
  uint64_t entry = shmb_coords_width_(info), value = shmb_width_(info->value_type);
  if (!fault &&
      !(shmb_fits_(&part.mapping_, info->values_offset, info->nnz, value) && info->values_offset >= sizeof *info &&
        (!entry ||
         (shmb_fits_(&part.mapping_, info->coords_offset, info->nnz, entry) && info->coords_offset >= sizeof *info &&
          (info->coords_offset + info->nnz * entry <= info->values_offset ||
           info->values_offset + info->nnz * value <= info->coords_offset)))))
    fault = "aligned arrays that lie inside the segment, and apart";
  if (!fault) return shmb_append_(c->error, &c->parts, &c->part_count, part);
  shmb_unmap_(&part.mapping_);
  return shmb_say_(c->error, SHMB_BAD_INPUT, "%s: expected %s", path.text, fault);
}

SHMB_API shmb_status shmb_join(shmb_consumer *c, const shmb_round *round) {
  shmb_control_record record;
  if (strcmp(round->run, c->run))
    return shmb_say_(c->error, SHMB_BAD_INPUT, "the processes attached to different runs");
  c->round = *round;
  shmb_free_parts_(&c->parts, &c->part_count);
  shmb_unmap_(&c->guess_mapping_);
  memset(&c->guess, 0, sizeof c->guess);
  for (int w = 0; w < c->writers_here; w++) {
    const shmb_lease_ *control = &c->controls_[w];
    SHMB_TRY_(shmb_enter_live_(c, control, &record, INFINITY));
    if (record.ticket < c->round.ticket && record.state != SHMB_WRITING)
      record.state = SHMB_RUNNING, record.ticket = c->round.ticket;
    SHMB_TRY_(shmb_require_running_(c, control, &record));
    SHMB_TRY_(shmb_commit_(c->error, control, &record));
    SHMB_TRY_(shmb_check_shape_(c->error, record.order, record.shape, record.base));
    if (!w) c->order = (int)record.order, c->base = record.base, memcpy(c->shape, record.shape, sizeof c->shape);
    if (record.round != c->round.number || record.generation != c->round.generation || record.parts > SHMB_MAX_PARTS ||
        (int)record.order != c->order || record.base != c->base ||
        memcmp(c->shape, record.shape, sizeof *c->shape * record.order))
      return shmb_say_(c->error, SHMB_BAD_INPUT, "writer %" PRIu32 " disagrees on the round, the parts or the shape",
                       control->writer);
    for (uint32_t number = 0; number < record.parts; number++) SHMB_TRY_(shmb_map_part_(c, &record, number));
    if (!control->writer && c->round.has_guess)
      SHMB_TRY_(shmb_read_model_(c->error, &c->guess, NULL, &c->guess_mapping_,
                                 shmb_path_(c->run, 0, "guess-%" PRIu64, c->round.number),
                                 shmb_header_(c->run, 0, SHMB_MODEL, 0), &record));
  }
  return SHMB_OK;
}

/* Enters entry n in an open-addressed table of 1 + positions. Returns 0 if its coordinate is there already. */
SHMB_API int shmb_is_new_(int64_t *table, uint64_t slots, const shmb_part *part, int64_t n, const int64_t *coordinate) {
  uint64_t hash = 0;
  for (uint32_t k = 0; k < part->info.order; k++) {
    hash = (hash ^ (uint64_t)coordinate[k]) * UINT64_C(0x9E3779B97F4A7C15);
    hash ^= hash >> 32;
  }
  for (hash %= slots; table[hash]; hash = (hash + 1) % slots)
    if (!shmb_compare_(part, table[hash] - 1, coordinate)) return 0;
  table[hash] = n + 1;
  return 1;
}

SHMB_API shmb_status shmb_check_part(shmb_consumer *c, const shmb_part *part) {
  const shmb_part_header *info = &part->info;
  uint64_t slots = info->nnz + info->nnz / 2 + 1;
  int is_dense = shmb_is_dense(info), needs_table = !info->sorted && !is_dense;
  int64_t coordinate[SHMB_MAX_MODES] = {0}, *table = needs_table ? (int64_t *)calloc(slots, sizeof *table) : NULL;
  const char *fault = NULL;
  if (needs_table && !table) return shmb_say_(c->error, SHMB_FAILURE, "out of memory");
  for (int64_t n = 0; n < part->nnz && !fault; n++) {
    if (is_dense && isfinite(shmb_value(part, n))) continue;
    for (int k = 0; k < (int)info->order; k++) {
      coordinate[k] = shmb_index(part, k, n);
      if (coordinate[k] < info->starts[k] || coordinate[k] >= info->stops[k]) fault = "is outside its box";
    }
    int order = table ? -shmb_is_new_(table, slots, part, n, coordinate)
                : n   ? shmb_compare_(part, n - 1, coordinate)
                      : -1;
    if (order >= 0) fault = order ? "breaks the order that its part promises" : "is there twice";
    if (!isfinite(shmb_value(part, n))) fault = "is not finite";
  }
  free(table);
  if (!fault) return SHMB_OK;
  int used = 0;
  for (uint32_t k = 0; k < info->order; k++)
    used += snprintf(c->error + used, 40, "%s%" PRId64, k ? ", " : "the entry at (", coordinate[k]);
  snprintf(c->error + used, 80, ") %s", fault);
  return SHMB_BAD_INPUT;
}

SHMB_API shmb_status shmb_check_producer(shmb_consumer *c) {
  shmb_control_record record;
  for (int w = 0; w < c->writers_here; w++) {
    shmb_status status = shmb_enter_live_(c, &c->controls_[w], &record, 0.5);
    if (status == SHMB_TIMEOUT) continue; /* stopped, but alive */
    SHMB_TRY_(status);
    SHMB_TRY_(shmb_require_running_(c, &c->controls_[w], &record));
    shmb_leave_(&c->controls_[w]);
  }
  return SHMB_OK;
}

SHMB_API shmb_status shmb_reply(shmb_consumer *c, const shmb_model *model) {
  shmb_control_record record;
  if (!c->writers_here) return SHMB_OK; /* nobody on this node wants it */
  uint32_t writer = c->controls_->writer;
  shmb_text_ path = shmb_path_(c->run, writer, "result-%" PRIu64, c->round.ticket);
  SHMB_TRY_(shmb_check_model_(c->error, model, c->order, c->shape));
  SHMB_TRY_(shmb_write_model_(c->error, path, shmb_header_(c->run, writer, SHMB_MODEL, 0), model));
  for (int w = c->writers_here; w--;) { /* writer 0 last */
    shmb_status status = shmb_enter_live_(c, &c->controls_[w], &record, INFINITY);
    if (!status) status = shmb_require_running_(c, &c->controls_[w], &record);
    if (status) return unlink(path.text), status; /* nobody else may be left to do it */
    record.state = SHMB_DONE, record.result_writer = writer;
    shmb_lock_(c->controls_[w].fd, F_UNLCK, SHMB_CLAIM_BYTE);
    SHMB_TRY_(shmb_commit_(c->error, &c->controls_[w], &record));
  }
  return SHMB_OK;
}

SHMB_API void shmb_fail(shmb_consumer *c, int proc, shmb_status status, const char *message) {
  shmb_control_record record;
  char ignored[sizeof c->error]; /* `message` is often c->error */
  for (int w = 0; w < c->writers_here && shmb_is_open_(&c->controls_[w]); w++) {
    if (!shmb_enter_(ignored, c->run, &c->controls_[w], &record, 0.5)) {
      if (record.state == SHMB_RUNNING && record.ticket == c->round.ticket) {
        record.state = SHMB_FAILED, record.failed_proc = proc;
        record.fault = status == SHMB_BAD_INPUT ? SHMB_BAD_INPUT : SHMB_FAILURE;
        memset(record.message, 0, sizeof record.message);
        memcpy(record.message, message, strnlen(message, sizeof record.message - 1));
      }
      shmb_commit_(ignored, &c->controls_[w], &record);
    }
    shmb_lock_(c->controls_[w].fd, F_UNLCK, SHMB_CLAIM_BYTE);
  }
}

#endif
