/* shmbridge.h and the FROSTT reader, with arguments that are easy to pass from Chapel. */
#ifndef SHMBRIDGE_CHAPEL_SHIM_H
#define SHMBRIDGE_CHAPEL_SHIM_H

#include "frostt.h"

typedef shmb_producer *shim_writer;

static inline shim_writer shim_new(void) { return (shim_writer)(calloc)(1, sizeof(shmb_producer)); }
static inline void shim_delete(shim_writer p) { /* which cannot throw */
  if (shmb_producer_close(p) && !p->control_.writer) (void)!dprintf(STDERR_FILENO, "shmbridge: %s\n", p->error);
  (free)(p);
}
static inline const char *shim_error(shim_writer p) { return p->error; }
static inline const char *shim_run(shim_writer p) { return p->run; }
static inline int shim_open(shim_writer p, const char *run, int writer) {
  return shmb_producer_open(p, writer ? run : NULL, writer);
}

static inline int shim_set_buffers(shim_writer p, int count, int skips) { return shmb_set_buffers(p, count, skips); }

static inline const char *shim_describe(shim_writer p) {
  const char *text = shmb_describe(p);
  return text ? text : "";
}

/* Chapel's arrays of index tuples are nnz x modes, in 64 bits. */
static inline shmb_layout shim_layout(int64_t base, const uint8_t *sorted_by) {
  shmb_layout layout = {SHMB_I64, SHMB_F64, SHMB_NNZ_BY_MODES, base, sorted_by};
  return layout;
}

static inline int shim_allocate(shim_writer p, int order, const int64_t *shape, int64_t base, int sorted,
                                const int64_t *starts, const int64_t *stops, int64_t nnz) {
  uint8_t modes[SHMB_MAX_MODES];
  for (int k = 0; k < SHMB_MAX_MODES; k++) modes[k] = (uint8_t)k;
  shmb_status status = shmb_begin_parts(p, order, shape, shim_layout(base, sorted ? modes : NULL));
  return status ? status : shmb_add_part(p, starts, stops, nnz);
}

static inline int shim_allocate_dense(shim_writer p, int order, const int64_t *shape, int64_t base, int column_major,
                                      const int64_t *starts, const int64_t *stops, const int64_t *ghosts) {
  shmb_layout layout = {0, SHMB_F64, column_major ? SHMB_DENSE_FORTRAN : SHMB_DENSE_C, base, NULL};
  int widths[SHMB_MAX_MODES];
  SHMB_TRY_(shmb_begin_parts(p, order, shape, layout));
  for (int k = 0; k < order; k++) widths[k] = 0 <= ghosts[k] && ghosts[k] <= UINT8_MAX ? (int)ghosts[k] : -1;
  return shmb_add_padded_part(p, starts, stops, widths);
}

/* The same box with another count of entries. */
static inline int shim_resize(shim_writer p, const int64_t *shape, int64_t nnz) {
  if (!p->part_count || shmb_is_dense(&p->parts->info))
    return shmb_say_(p->error, SHMB_BAD_INPUT, "only a sparse tensor can be resized");
  const shmb_part_header info = p->parts->info;
  return shim_allocate(p, (int)info.order, shape, info.base, (int)info.sorted, info.starts, info.stops, nnz);
}

static inline int shim_read(shim_writer p, const char *path, int order, int slab, int slabs, int64_t *shape) {
  frostt_summary summary;
  shmb_status status = frostt_summarise(p, path, &summary);
  if (status) return status;
  if (summary.order != order)
    return snprintf(p->error, sizeof p->error, "expected %d modes, found %d", order, summary.order), SHMB_BAD_INPUT;
  memcpy(shape, summary.shape, sizeof *shape * (size_t)order);
  return frostt_load(p, path, &summary, shim_layout(summary.base, NULL), slab, slab + 1, slabs);
}

static inline int64_t shim_nnz(shim_writer p) { return p->parts->nnz; }
static inline int64_t shim_base(shim_writer p) { return p->parts->info.base; }
static inline int64_t shim_start(shim_writer p, int mode) { return p->parts->info.starts[mode]; }
static inline int64_t shim_stop(shim_writer p, int mode) { return p->parts->info.stops[mode]; }
static inline int64_t *shim_coords(shim_writer p) { return (int64_t *)p->parts->coords; }
static inline double *shim_values(shim_writer p) { return (double *)p->parts->values; }
static inline int64_t shim_stored(shim_writer p) { return (int64_t)shmb_stored_(&p->parts->info); }
static inline double *shim_padded(shim_writer p) { return (double *)p->parts->padded; }
static inline int64_t shim_previous_stored(shim_writer p) {
  return p->previous ? (int64_t)shmb_stored_(&p->previous->info) : 0;
}
static inline double *shim_previous(shim_writer p) { return p->previous ? (double *)p->previous->padded : NULL; }

/* The place in `values`, or -1. */
static inline int64_t shim_find(shim_writer p, const int64_t *coordinate) {
  const int64_t n = shmb_find(p->parts, coordinate);
  return n < 0 ? n : shmb_offset(p->parts, n);
}

/* A push in pieces, so that all locales agree before any of them hands its part over. */
static inline int shim_await_room(shim_writer p, const char *label, double timeout, int *has_room) {
  p->stream_.patience = p->skips_ ? 0 : timeout;
  for (const double began = shmb_now_();;) {
    SHMB_TRY_(shmb_make_room_(p, label, has_room));
    if (*has_room || p->skips_) return SHMB_OK;
    SHMB_TRY_(shmb_keep_waiting_(p, NULL, began, timeout));
  }
}

static inline int shim_say_refusals(shim_writer p) { return shmb_say_refusals_(p); }

static inline void shim_hand_over(shim_writer p, const char *label, int is_handed) {
  shmb_count_step_(p, label, is_handed);
  shmb_rotate_(p, shmb_free_slot_(p));
}

/* `descriptions` are joined by form feeds. */
static inline int shim_publish(shim_writer p, const char *path, int writers, const char *descriptions) {
  char *text = strdup(descriptions), *rest = text;
  const char **each = (const char **)(calloc)((size_t)writers, sizeof *each);
  for (int w = 0; each && w < writers; w++) each[w] = strsep(&rest, "\f");
  shmb_status status = shmb_publish(p, path, writers, each);
  (free)(text), (free)(each);
  return status;
}

/* A Chapel model is one matrix: the weights, then each factor's rows. A rank of 0 means no guess. */
static inline int shim_ask(shim_writer p, const char *request, int64_t rank, const int64_t *shape, const double *rows) {
  shmb_model guess = {(int)p->parts->info.order, rank, {0}, rows, {0}, NULL, 0};
  for (int k = 0; rank && k < guess.order; k++)
    guess.factors[k] = rows += (k ? shape[k - 1] : 1) * rank, guess.shape[k] = shape[k];
  return shmb_ask(p, request, rank ? &guess : NULL);
}

static inline int64_t shim_rank(shim_writer p) { return p->model.rank; }
static inline int64_t shim_length(shim_writer p, int mode) { return p->model.shape[mode]; }

static inline void shim_copy_model(shim_writer p, double *rows) {
  for (int k = -1; k < p->model.order; k++) {
    size_t count = (size_t)((k < 0 ? 1 : p->model.shape[k]) * p->model.rank);
    memcpy(rows, k < 0 ? p->model.weights : p->model.factors[k], count * sizeof *rows);
    rows += count;
  }
}

static inline int64_t shim_tucker_rank(shim_writer p, int mode) { return p->tucker.order ? p->tucker.ranks[mode] : 0; }

/* The factors follow each other in `rows`, each of which has this `width`. */
static inline void shim_copy_tucker(shim_writer p, double *core, double *rows, int64_t width) {
  const shmb_tucker_model *model = &p->tucker;
  memcpy(core, model->core, sizeof *core * (size_t)shmb_core_cells_(model));
  for (int k = 0; k < model->order; k++)
    for (int64_t i = 0; i < model->shape[k]; i++, rows += width)
      memcpy(rows, model->factors[k] + i * model->ranks[k], sizeof *rows * (size_t)model->ranks[k]);
}

/* A hierarchical Tucker model that outlives its segment: the nodes, and after them their bases. */
typedef shmb_ht_model *shim_ht;

static inline int shim_has_ht(shim_writer p) { return p->ht.count > 0; }

static inline shim_ht shim_copy_ht(shim_writer p) {
  shim_ht copy = (shim_ht)(malloc)(sizeof *copy + p->model_mapping_.size);
  if (!copy) return NULL;
  const char *bytes = (const char *)memcpy(copy + 1, p->model_mapping_.start, p->model_mapping_.size);
  *copy = p->ht;
  for (int n = 0; n < copy->count; n++)
    copy->nodes[n].basis =
        (const double *)(const void *)(bytes + ((const char *)p->ht.nodes[n].basis - p->model_mapping_.start));
  return copy;
}

static inline int shim_is_ht(shim_ht model) { return model != NULL; }
static inline void shim_delete_ht(shim_ht model) { (free)(model); }

/* 0 if no node has exactly these modes. */
static inline int64_t shim_node_rank(shim_ht model, int first, int last) {
  for (int n = 0; n < model->count; n++)
    if (model->nodes[n].first == first && model->nodes[n].last == last) return model->nodes[n].rank;
  return 0;
}

static inline void shim_copy_leaf(shim_ht model, int mode, int64_t length, double *rows) {
  for (int n = 0; n < model->count; n++)
    if (model->nodes[n].first == mode && model->nodes[n].last == mode)
      memcpy(rows, model->nodes[n].basis, sizeof *rows * (size_t)(length * model->nodes[n].rank));
}

#endif
