/* shmbridge.h: hand a tensor to another program through shared memory, and get a model back.
 *
 * This file is the contract, and docs/protocol.md gives the rules behind it. The implementation is in the folder
 * shmbridge/ beside it. C11 or C++17, Linux, nothing to link. With a strict -std=c11, include this header first.
 *
 * Calls never abort. After a status other than SHMB_OK, the handle's `error` says why. Any call can return
 * SHMB_FAILURE if the system refuses memory or a segment, and SHMB_BAD_INPUT if a segment is malformed.
 * The caller owns each handle, uses it from one thread at a time, and closes it even if opening failed. The handle owns
 * all that it points to, and keeps no pointer to an argument. Names that end in an underscore are private.
 */
#ifndef SHMBRIDGE_H
#define SHMBRIDGE_H

#define SHMB_VERSION 1 /* of the protocol. A segment or a metadata file of another version is refused */

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <float.h>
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
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>
#ifndef O_CLOEXEC
#error "include shmbridge.h before the system's headers, or compile with -D_DEFAULT_SOURCE"
#endif

/* ---- The bytes in shared memory ----
 * Numbers are in the machine's byte order. Offsets count bytes from the start of a segment, and are multiples of 64.
 * Text is UTF-8, and ends at a NUL or with its field. Unused bytes are 0. A writer is one process of the producer. */

#define SHMB_MAX_MODES 32                 /* of a tensor */
#define SHMB_MAX_PARTS 65536              /* of a run, and the limit on its writers too */
#define SHMB_MAX_BUFFERS 256              /* sets of parts, of one writer */
#define SHMB_MAX_INDEX (INT64_C(1) << 62) /* bounds a mode's length, and the size of the base */
#define SHMB_MAX_CELL_WEIGHT 1e30         /* so that weighted sums of squares stay finite */

/* Kinds of segment, states of a writer, types of element, storages of a part, and families of model. */
enum { SHMB_CONTROL = 1, SHMB_PART, SHMB_MODEL, SHMB_STEPS };
enum { SHMB_WRITING = 1, SHMB_READY, SHMB_RUNNING, SHMB_DONE, SHMB_FAILED };
enum { SHMB_I32 = 1, SHMB_U32, SHMB_I64, SHMB_U64, SHMB_F32, SHMB_F64, SHMB_U8 };
enum {
  SHMB_MODES_BY_NNZ = 1,
  SHMB_NNZ_BY_MODES,
  SHMB_DENSE_C,
  SHMB_DENSE_FORTRAN,
  SHMB_PADDED_C,
  SHMB_PADDED_FORTRAN,
  SHMB_CELL_WEIGHTS = 16 /* a flag to add to any of those: the part has a weight for each value */
};
enum {
  SHMB_FAMILY_CP = 1,
  SHMB_FAMILY_HIERARCHICAL_TUCKER,
  SHMB_FAMILY_LABELS,
  SHMB_FAMILY_MISSING_CELLS,
  SHMB_FAMILY_TUCKER
};
/* The bytes of a control segment that carry its four locks. */
enum { SHMB_OWNER_BYTE, SHMB_USERS_BYTE, SHMB_MUTEX_BYTE, SHMB_CLAIM_BYTE };

/* The start of every segment, /dev/shm/shmbridge-RUN-WRITER-MEMBER. Whoever creates the segment writes it, once. */
typedef struct {
  char magic[8];     /* SHMBRIDG */
  uint32_t version;  /* SHMB_VERSION */
  uint32_t kind;     /* SHMB_CONTROL, SHMB_PART, SHMB_MODEL or SHMB_STEPS: which struct this one begins */
  uint64_t size;     /* of the whole segment, in bytes */
  char run[32];      /* RUN in the name: random lower-case hexadecimal digits */
  uint32_t writer;   /* WRITER in the name, from 0 */
  uint32_t reserved; /* 0 */
} shmb_header;

/* A writer's state; writer 0's decides. Access it with pread and pwrite, while holding the lock on SHMB_MUTEX_BYTE.
 * Each comment starts with who writes the field. */
typedef struct {
  shmb_header header;            /* producer: of kind SHMB_CONTROL */
  uint32_t state;                /* producer: WRITING and READY. Consumer: RUNNING and DONE. Either: FAILED */
  uint32_t closed;               /* producer: 1 once it has ended on purpose; written alone, without the lock */
  uint64_t round;                /* producer: the number of its latest request, from 1 */
  uint64_t ticket;               /* consumer: the number of the latest claim, from 1 */
  uint64_t generation;           /* producer: the number of the current set of parts */
  int64_t created;               /* producer: when it began, in seconds since 1970 */
  uint32_t has_guess;            /* producer: 1 if the member guess-ROUND exists */
  uint32_t result_writer;        /* consumer, in DONE: the writer whose member result-TICKET is this node's reply */
  uint32_t fault;                /* whoever sets FAILED: SHMB_BAD_INPUT, or SHMB_FAILURE for anything else */
  int32_t failed_proc;           /* whoever sets FAILED: the MPI rank that failed, or -1 */
  uint32_t parts;                /* producer: how many parts this writer has; may be 0 */
  uint32_t order;                /* producer: the number of modes */
  int64_t base;                  /* producer: the first index of every mode */
  uint32_t has_labels;           /* producer, on writer 0: 1 if the member labels-GENERATION exists */
  uint32_t buffers;              /* producer: how many sets of parts it has; 0 means 1 */
  int64_t shape[SHMB_MAX_MODES]; /* producer: how many indices each mode of the whole tensor has */
  char message[1024];            /* whoever sets FAILED: why, for people to read */
  char request[2048];            /* producer: the fit wanted, as lines of "name: value" */
} shmb_control_record;

/* The start of a part: the entries of one box. Its writer writes it once, and consumers only read the segment.
 * If `storage` also has the flag SHMB_CELL_WEIGHTS, a second array like the values, ghosts included, begins at the
 * first multiple of 64 at or after their end. It says how many times each entry's loss counts. All parts have it, or
 * none. */
typedef struct {
  shmb_header header;                /* of kind SHMB_PART */
  uint32_t storage;                  /* SHMB_MODES_BY_NNZ or SHMB_NNZ_BY_MODES; or SHMB_DENSE_* or SHMB_PADDED_* */
  uint32_t reserved;                 /* 0 */
  uint32_t index_type;               /* SHMB_I32, SHMB_U32, SHMB_I64 or SHMB_U64; not read if dense */
  uint32_t value_type;               /* SHMB_F32 or SHMB_F64 */
  uint32_t order;                    /* the number of modes, as in the control record */
  uint32_t sorted;                   /* 1 if the entries ascend in the order of `sorted_by`; not read if dense */
  int64_t base;                      /* the first index of every mode, as in the control record */
  uint64_t nnz;                      /* how many entries; may be 0. If dense, how many cells the box has */
  uint64_t coords_offset;            /* bytes to order x nnz indices into the whole tensor; not read if dense */
  uint64_t values_offset;            /* bytes to nnz values, or if padded to the first ghost cell */
  uint8_t sorted_by[SHMB_MAX_MODES]; /* the sort's modes, from 0, the slowest first */
  int64_t starts[SHMB_MAX_MODES];    /* the box's first index in each mode, counting from `base` */
  int64_t stops[SHMB_MAX_MODES];     /* one past its last index in each mode */
  uint8_t ghosts[SHMB_MAX_MODES];    /* if padded: how many more cells each mode has, on either side of the box */
} shmb_part_header;

/* The start of a writer's queue of steps. Each comment starts with who writes the field. A counter is stored with
 * release order, and loaded with acquire order. */
typedef struct {
  shmb_header header;    /* producer: of kind SHMB_STEPS */
  uint64_t entries;      /* producer: how many shmb_step_entry follow. Push n, from 0, uses entry n % entries */
  uint64_t pushed;       /* producer: how many steps it has handed over */
  uint64_t steps;        /* producer: how many it has handed over or skipped; stored after `pushed` */
  uint64_t wanted;       /* producer: it waits for a model of so many steps */
  uint64_t taken;        /* consumer: how many of those that were handed over it has given back */
  uint64_t modelled;     /* consumer: the model has met a `wanted` of up to so many steps */
  uint64_t model;        /* consumer: SERIAL of the newest member latest-SERIAL, or 0 */
  uint64_t model_writer; /* consumer: the writer whose member that is */
} shmb_queue_header;

/* One step, which the producer writes before it counts it as pushed. */
typedef struct {
  uint64_t step;                 /* its number from 0, among skipped steps too */
  uint64_t generation;           /* of its parts */
  uint64_t labels;               /* on writer 0: GENERATION of its member labels-GENERATION, or 0 */
  uint32_t parts;                /* how many this writer has */
  uint32_t order;                /* the number of the step's modes */
  int64_t base;                  /* the first index of every mode */
  int64_t shape[SHMB_MAX_MODES]; /* how many indices each mode of the whole step has */
  char label[4096];              /* the step's own; may be empty */
  char refusal[1024];            /* consumer, on writer 0: why it left the step out, if it did */
} shmb_step_entry;

/* The start of a table of arrays. Its creator writes it once: a consumer for a result, and otherwise writer 0. */
typedef struct {
  shmb_header header; /* of kind SHMB_MODEL */
  uint32_t family;    /* SHMB_FAMILY_*, which says what arrays there are */
  uint32_t arrays;    /* how many shmb_array_entry follow without a gap; at most 1,024 */
} shmb_model_header;

/* One array of a table, written with the table's header. */
typedef struct {
  char name[24];       /* such as "weights", "factor_0" or "report" */
  uint32_t type;       /* of its elements: SHMB_I32 to SHMB_U8 */
  uint32_t dimensions; /* 1 to 3 */
  uint64_t shape[3];   /* elements along each dimension. The last index is fastest */
  uint64_t offset;     /* bytes from the start of the segment to the first element */
} shmb_array_entry;

static_assert(sizeof(shmb_control_record) == 3472 && sizeof(shmb_part_header) == 696, "unexpected padding");

/* ---- What callers hold ---- */

typedef enum {
  SHMB_OK,
  SHMB_BAD_INPUT, /* an argument, a file, a segment, or the data as the consumer found it */
  SHMB_FAILURE,   /* the peer failed or died, or the system refused */
  SHMB_TIMEOUT,   /* the peer did not appear */
  SHMB_CLOSED     /* the producer has finished */
} shmb_status;

/* How a writer stores its parts. A `storage` such as SHMB_DENSE_C | SHMB_CELL_WEIGHTS gives them weights, all 1. */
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
  void *values;       /* with ghosts, the first cell inside them; see shmb_stride */
  void *padded;       /* the first ghost cell, or without ghosts the same as `values` */
  void *cell_weights; /* of the same type as `values`, and indexed like them; or NULL if each entry counts once */
  shmb_mapping_ mapping_;
} shmb_part;

/* A CP model: the sum over r of weights[r] times the outer product of column r of each factor. */
typedef struct {
  int order;
  int64_t rank, shape[SHMB_MAX_MODES];
  const double *weights, *factors[SHMB_MAX_MODES]; /* factor k is shape[k] x rank, row by row */
  const char *report;                              /* a JSON object without a final NUL, or NULL */
  size_t report_size;
} shmb_model;

/* A Tucker model. Factor k is shape[k] x ranks[k], and the core has those ranks. The last index is fastest. */
typedef struct {
  int order; /* 0 if the reply is of another family */
  int64_t shape[SHMB_MAX_MODES], ranks[SHMB_MAX_MODES];
  const double *core, *factors[SHMB_MAX_MODES];
} shmb_tucker_model;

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

/* What shmb_push does when no buffer is free. */
enum { SHMB_WAIT, SHMB_SKIP };

/* One box of a tensor, for shmb_open. Whatever is left 0 or NULL has its default. */
typedef struct {
  int order;
  int64_t shape[SHMB_MAX_MODES];                         /* of the whole tensor, or of one whole step */
  int64_t starts[SHMB_MAX_MODES], stops[SHMB_MAX_MODES]; /* this process's half-open box; shmb_open takes everything */
  int ghosts[SHMB_MAX_MODES];                            /* cells on either side, in each mode */
  const char *names[SHMB_MAX_MODES];                     /* of the modes: all or none */
  shmb_layout layout;                                    /* SHMB_I64, SHMB_F64 and SHMB_DENSE_C */
  int64_t nnz;                                           /* if the storage is sparse */
  int buffers, when_full;                                /* 1, and SHMB_WAIT */
  const char *stream;                                    /* the request of a stream to begin; NULL for rounds */
} shmb_field;

typedef struct {
  shmb_part *parts;
  int count;
  uint64_t generation;
} shmb_set_;

typedef struct {
  shmb_mapping_ queue;
  uint64_t pushed, returned, labels, serial, told; /* `told`: the last ticket whose failure was reported */
  double patience;                                 /* for a consumer to appear, when closing */
  uint64_t refused;                                /* steps, since that was last reported */
  char refusal[1024];                              /* of the first of those */
  int is_handed;                                   /* the only buffer, whose push was cut short */
} shmb_stream_;

typedef struct {
  char error[1280], run[33];
  shmb_part *parts; /* this writer's; the array moves when one is added, the data does not */
  int part_count;
  const shmb_part *previous; /* those that the last push or ask moved on from. Only their ghosts may be written to */
  int previous_count;
  uint64_t steps, skipped;  /* how many steps were pushed or skipped, and how many of those were skipped */
  shmb_model model;         /* after shmb_wait or shmb_latest, until the next of those, or until the next round */
  shmb_ht_model ht;         /* in its place after "method: ht"; then `model` has only the report */
  shmb_tucker_model tucker; /* likewise after "method: tucker" */
  shmb_mapping_ model_mapping_;
  shmb_part_header layout_;
  shmb_lease_ control_, metadata_;
  char *path_, *description_;
  pid_t pid_;
  uint64_t checksum_; /* of the parts, as shmb_ask offered them */
  shmb_set_ *sets_;   /* that of `slot_` is in `parts`. A set's generation is `first_generation_` plus its slot */
  int buffers_, slot_, skips_, is_adding_, needs_wait_;
  uint64_t first_generation_;
  shmb_stream_ stream_;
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
  int takes_cell_weights;    /* set it after shmb_attach if your solver honours them */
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

/* ---- Producing: open, begin_parts, add_part and fill, publish, then ask and wait as often as you like ---- */

/* Sweeps dead runs and starts this one. Writer 0 passes a NULL `run`, and the others its p->run; else BAD_INPUT. */
SHMB_API shmb_status shmb_producer_open(shmb_producer *p, const char *run, int writer);
/* Drops this writer's parts and model, and starts a new set. Every writer calls it equally often.
 * BAD_INPUT if the shape is beyond the limits, a consumer is working on a round, or a stream would get cell weights. */
SHMB_API shmb_status shmb_begin_parts(shmb_producer *p, int order, const int64_t *shape, shmb_layout layout);
/* Appends to p->parts a part of exactly `nnz` entries to fill, for the half-open box from `starts` to `stops`.
 * BAD_INPUT if the box leaves the tensor, overlaps another of this writer's, or does not suit `nnz` or the layout. */
SHMB_API shmb_status shmb_add_part(shmb_producer *p, const int64_t *starts, const int64_t *stops, int64_t nnz);
/* The same for dense storage, with a value for every cell of the box. */
SHMB_API shmb_status shmb_add_dense_part(shmb_producer *p, const int64_t *starts, const int64_t *stops);
/* The same, with ghosts[k] more cells, from 0 to 255, on either side in mode k. No consumer reads those. */
SHMB_API shmb_status shmb_add_padded_part(shmb_producer *p, const int64_t *starts, const int64_t *stops,
                                          const int *ghosts);
/* After shmb_begin_parts, and before a stream begins: gives each mode a name, for the model. Only writer 0's count. */
SHMB_API shmb_status shmb_name_modes(shmb_producer *p, const char *const *names);
/* Text about this writer's parts, to send to writer 0. It lasts until the next describe or publish. NULL on failure. */
SHMB_API const char *shmb_describe(shmb_producer *p);
/* Writer 0 writes the metadata file, given every writer's description in order; a lone writer passes 1 and NULL.
 * BAD_INPUT if there is no part, or `path` cannot be written, is a live run's, or holds something else. */
SHMB_API shmb_status shmb_publish(shmb_producer *p, const char *path, int writers, const char *const *descriptions);
/* Raises READY, on writer 0 last. `request` is lines such as "rank: 16\n". `guess` may be NULL; writer 0's is copied.
 * BAD_INPUT before shmb_publish, while a consumer works, for a request over 2,047 bytes, or for an unsuitable guess.
 * With several buffers it moves p->parts to another set, and the round before must have been waited for. */
SHMB_API shmb_status shmb_ask(shmb_producer *p, const char *request, const shmb_model *guess);
/* Sets p->model, p->tucker or p->ht. Whatever the outcome, the parts are yours again. With several writers, writer 0
 * waits, and if it succeeds the others call this too. TIMEOUT if no consumer appears within `timeout` seconds; one that
 * does has as long as it lives. FAILURE if it fails or dies. BAD_INPUT if it refuses, or the parts changed after
 * shmb_ask. In a stream, any writer calls it for the model of all steps so far, and the stream goes on. If steps were
 * left out as not valid, and no push has said so, it sets p->model all the same, and returns BAD_INPUT once. */
SHMB_API shmb_status shmb_wait(shmb_producer *p, double timeout);
/* This writer's state now, without waiting; a dead consumer shows as SHMB_FAILED on writer 0. Several writers poll it
 * together, since a consumer reports a failure only on its own node. shmb_wait then gives that writer's outcome. */
SHMB_API int shmb_state(shmb_producer *p);
/* Removes everything that this writer made. Its parts and model are gone afterwards.
 * In a stream it first lets a consumer take the last steps, and waits as long for one to appear as the last push would.
 * Then FAILURE means that steps are lost for want of a consumer, and BAD_INPUT is as from shmb_wait. */
SHMB_API shmb_status shmb_producer_close(shmb_producer *p);

/* ---- Streaming: open, then fill and push each step. shmbridge_mpi.h has the same for an MPI program ---- */

/* All that a lone writer of one part does before it fills it: from shmb_producer_open to shmb_begin_stream. */
SHMB_API shmb_status shmb_open(shmb_producer *p, const char *path, const shmb_field *field);
/* Before the first shmb_begin_parts: have `count` sets of parts. `when_full` is SHMB_WAIT, or SHMB_SKIP with 3 or more.
 * A set holds what was last written to it, so each needs its own coordinates and cell weights too. */
SHMB_API shmb_status shmb_set_buffers(shmb_producer *p, int count, int when_full);
/* In place of shmb_ask, and like it on writer 0 last. Between steps, shmb_begin_parts needs no new shmb_publish.
 * BAD_INPUT if the parts have cell weights. */
SHMB_API shmb_status shmb_begin_stream(shmb_producer *p, const char *request);
/* Hands p->parts over as the next step, under a `label` that may be NULL, and moves p->parts to a free set.
 * It fails as shmb_wait does, once for each consumer, but only if it has to wait. It returns BAD_INPUT, once, if the
 * consumer has left out earlier steps as not valid. After any failure the step is still in p->parts, and this writer
 * goes on by pushing it again. */
SHMB_API shmb_status shmb_push(shmb_producer *p, const char *label, double timeout);
/* Sets p->model to the stream's newest, without waiting. The step is its mode 0. Its rank is 0 while there is none. */
SHMB_API shmb_status shmb_latest(shmb_producer *p);

/* ---- Consuming: attach, then for each round claim, join, check the parts, and reply or fail ----
 * Once the producer has gone, claim, join, check_producer and reply return CLOSED, or FAILURE if it died. */

/* Every process waits for the metadata file to name a live producer. TIMEOUT after `timeout` seconds, and BAD_INPUT
 * if the file is not metadata of this version. */
SHMB_API shmb_status shmb_attach(shmb_consumer *c, const char *path, double timeout);
/* One process with c->decides waits for a round later than the last one joined, and takes it.
 * TIMEOUT after `timeout` seconds, which may be INFINITY. */
SHMB_API shmb_status shmb_claim(shmb_consumer *c, double timeout, shmb_round *round);
/* Every process maps its node's parts, read-only. Headers and sizes are checked, in time that does not grow with the
 * data. BAD_INPUT if boxes overlap or writers disagree, and FAILURE if the round has ended.
 * A stream of pushed steps is BAD_INPUT too: only the Python consumer takes those. So are cell weights, unless
 * c->takes_cell_weights is set and all parts have them. */
SHMB_API shmb_status shmb_join(shmb_consumer *c, const shmb_round *round);
/* One pass over a part. BAD_INPUT unless indices are in the box, in order and distinct, values are finite, and any cell
 * weights are from 0 to SHMB_MAX_CELL_WEIGHT. */
SHMB_API shmb_status shmb_check_part(shmb_consumer *c, const shmb_part *part);
/* Call it now and then while solving. FAILURE once the round was withdrawn, or has failed on this node. */
SHMB_API shmb_status shmb_check_producer(shmb_consumer *c);
/* One process on each node hands back a copy of the model; the one that claimed the round goes last.
 * BAD_INPUT unless the model is finite and has the tensor's shape, and FAILURE if the round has ended. */
SHMB_API shmb_status shmb_reply(shmb_consumer *c, const shmb_model *model);
/* Any process ends the round with a message. The claiming process calls it too, before it claims again. */
SHMB_API void shmb_fail(shmb_consumer *c, int proc, shmb_status status, const char *message);
/* Unmaps the parts and the guess, and removes nothing. The producer sees an unanswered round as a dead consumer. */
SHMB_API void shmb_consumer_close(shmb_consumer *c);
/* The value of `name` in the request, or NULL. It points into `round`, and ends with its line. */
SHMB_API const char *shmb_setting(const shmb_round *round, const char *name);

/* ---- Entries in any layout, and cells of models ----
 * These check no bounds. Modes and positions `n` count from 0. For speed, read `coords` and `values` directly. */

/* Whether a part has a value for every cell of its box, and no coordinates. */
SHMB_API int shmb_is_dense(const shmb_part_header *info);
/* Of a dense part: how many values lie between neighbours along `mode`, ghosts included. */
SHMB_API int64_t shmb_stride(const shmb_part *part, int mode);
/* Where entry n is in `values`. That is n, unless the part has ghosts. */
SHMB_API int64_t shmb_offset(const shmb_part *part, int64_t n);
/* Entry n's index in `mode`, counting from the base. */
SHMB_API int64_t shmb_index(const shmb_part *part, int mode, int64_t n);
/* Entry n's value, whichever type it is stored in. */
SHMB_API double shmb_value(const shmb_part *part, int64_t n);
/* For producers. In a dense part the position says which cell it is, and `coordinate` is not read. */
SHMB_API void shmb_set_entry(const shmb_part *part, int64_t n, const int64_t *coordinate, double value);
/* Entry n's cell weight, which is 1 in a part that has none. */
SHMB_API double shmb_cell_weight(const shmb_part *part, int64_t n);
/* For producers. Returns 1, or else 0 and writes nothing: if the part has no cell weights, or if they are floats and
 * this one is too small or too large for that type. */
SHMB_API int shmb_set_cell_weight(const shmb_part *part, int64_t n, double weight);
/* The position of the entry at `coordinate`, or -1. A sparse part is bisected if sorted, and otherwise scanned. */
SHMB_API int64_t shmb_find(const shmb_part *part, const int64_t *coordinate);
/* The value of a Tucker model at a cell, whose indices count from 0. NaN if there is no such model. */
SHMB_API double shmb_tucker_value(const shmb_tucker_model *model, const int64_t *cell);
/* The same of a hierarchical Tucker model. NaN also if memory ran out. */
SHMB_API double shmb_ht_value(const shmb_ht_model *model, const int64_t *cell);

/* The implementation. Each file uses only those above it. */
#include "shmbridge/errors.h"
#include "shmbridge/leases.h"
#include "shmbridge/segments.h"
#include "shmbridge/control.h"
#include "shmbridge/parts.h"
#include "shmbridge/arrays.h"
#include "shmbridge/model_cp.h"
#include "shmbridge/model_ht.h"
#include "shmbridge/model_tucker.h"
#include "shmbridge/models.h"
#include "shmbridge/metadata.h"
#include "shmbridge/buffers.h"
#include "shmbridge/steps.h"
#include "shmbridge/producer.h"
#include "shmbridge/field.h"
#include "shmbridge/consumer.h"

#endif
