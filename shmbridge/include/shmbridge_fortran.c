/* What shmbridge.f90 calls. Define SHMB_MPI, and compile with mpicc, for a program that passes a communicator. */
#ifdef SHMB_MPI
#include "shmbridge_mpi.h"
#define EITHER(w, alone, together) ((w)->has_comm ? (together) : (alone))
#else
#include "shmbridge.h"
#define EITHER(w, alone, together) (alone)
#endif

typedef struct {
  shmb_producer p;
  shmb_field field;
  int has_comm;
#ifdef SHMB_MPI
  MPI_Comm comm;
#endif
} writer;

/* The same as `view` in shmbridge.f90. */
typedef struct {
  void *values, *previous, *coords, *cell_weights;
  int64_t size, previous_size, order, steps, skipped;
} view;

writer *shmb_fortran_new(void) { return (writer *)calloc(1, sizeof(writer)); }

/* `bounds` has a row each for the shape, the box's first indices, its last ones, and the ghosts, or is NULL if their
 * lengths differ. `names` follow each other, each with its NUL. A negative `nnz` means dense. An empty `stream` means
 * rounds, and `comm` may be NULL. */
int shmb_fortran_open(writer *w, const char *path, int order, const int64_t *bounds, int64_t nnz, int is_single,
                      int has_weights, int buffers, int skips, const char *names, const char *stream, const int *comm) {
  shmb_field *field = &w->field;
  if (!bounds)
    return shmb_say_(w->p.error, SHMB_BAD_INPUT, "lower, upper, ghosts and names need one entry for each mode");
  SHMB_TRY_(shmb_check_shape_(w->p.error, order, bounds, 1));
  for (int k = 0; k < order; k++) {
    field->shape[k] = bounds[k], field->starts[k] = bounds[order + k], field->stops[k] = bounds[2 * order + k] + 1;
    field->ghosts[k] = (int)bounds[3 * order + k];
    if (*names) field->names[k] = names, names += strlen(names) + 1;
  }
  field->order = order, field->nnz = nnz, field->buffers = buffers, field->when_full = skips,
  field->stream = *stream ? stream : NULL;
  field->layout.storage = nnz < 0 ? SHMB_DENSE_FORTRAN : SHMB_NNZ_BY_MODES;
  if (has_weights) field->layout.storage |= SHMB_CELL_WEIGHTS;
  field->layout.value_type = is_single ? SHMB_F32 : SHMB_F64, field->layout.index_type = SHMB_I64,
  field->layout.base = 1;
  if (!(w->has_comm = comm != NULL)) {
    for (int k = 0; k < order; k++)
      if (field->starts[k] != 1 || field->stops[k] != field->shape[k] + 1)
        return shmb_say_(w->p.error, SHMB_BAD_INPUT, "a box that is not the whole tensor needs a communicator");
    return shmb_open(&w->p, path, field);
  }
#ifdef SHMB_MPI
  return shmb_mpi_open(&w->p, w->comm = MPI_Comm_f2c((MPI_Fint)*comm), path, field);
#else
  return shmb_say_(w->p.error, SHMB_BAD_INPUT, "for a communicator, compile shmbridge_fortran.c with -DSHMB_MPI");
#endif
}

int shmb_fortran_resize(writer *w, int64_t nnz) {
  const shmb_field *field = &w->field;
  shmb_status status = SHMB_OK;
  if (field->nnz < 0 || !shmb_queue_(&w->p))
    status = shmb_say_(w->p.error, SHMB_BAD_INPUT, "only the steps of a sparse stream can be resized");
  if (!status) status = shmb_begin_parts(&w->p, field->order, field->shape, field->layout);
  if (!status) status = shmb_add_part(&w->p, field->starts, field->stops, nnz);
  return EITHER(w, status, shmb_mpi_agree(&w->p, w->comm, status));
}

int shmb_fortran_push(writer *w, const char *label, double timeout) {
  return EITHER(w, shmb_push(&w->p, label, timeout), shmb_mpi_push(&w->p, w->comm, label, timeout));
}

int shmb_fortran_ask(writer *w, const char *request) {
  return EITHER(w, shmb_ask(&w->p, request, NULL), shmb_mpi_ask(&w->p, w->comm, request, NULL));
}

int shmb_fortran_wait(writer *w, double timeout) {
  return EITHER(w, shmb_wait(&w->p, timeout), shmb_mpi_wait(&w->p, w->comm, timeout));
}

int shmb_fortran_latest(writer *w) { return shmb_latest(&w->p); }

int shmb_fortran_close(writer *w) { return EITHER(w, shmb_producer_close(&w->p), shmb_mpi_close(&w->p, w->comm)); }

void shmb_fortran_free(writer *w) { free(w); }

void shmb_fortran_view(const writer *w, view *result) {
  const shmb_producer *p = &w->p;
  memset(result, 0, sizeof *result);
  result->order = w->field.order, result->steps = (int64_t)p->steps, result->skipped = (int64_t)p->skipped;
  if (p->part_count) {
    result->values = p->parts->padded;
    result->coords = p->parts->coords;
    result->cell_weights = shmb_padded_weights_(p->parts);
    result->size = (int64_t)shmb_stored_(&p->parts->info);
  }
  if (p->previous_count)
    result->previous = p->previous->padded, result->previous_size = (int64_t)shmb_stored_(&p->previous->info);
}

const char *shmb_fortran_error(const writer *w, int64_t *length) {
  *length = (int64_t)strlen(w->p.error);
  return w->p.error;
}

/* Mode 0 is the weights. `shape` gets the rank and the rows, which are 0 if there is no such matrix. */
const double *shmb_fortran_matrix(const writer *w, int mode, int64_t *shape) {
  const shmb_model *model = &w->p.model;
  const shmb_tucker_model *tucker = &w->p.tucker;
  if (1 <= mode && mode <= tucker->order) {
    shape[0] = tucker->ranks[mode - 1], shape[1] = tucker->shape[mode - 1];
    return tucker->factors[mode - 1];
  }
  const int exists = 0 <= mode && mode <= model->order && model->rank;
  shape[0] = model->rank, shape[1] = !exists ? 0 : mode ? model->shape[mode - 1] : 1;
  return !exists ? NULL : mode ? model->factors[mode - 1] : model->weights;
}

/* Returns how many cells a Tucker model's core has, and copies them in Fortran's order, unless `cells` is NULL. */
int64_t shmb_fortran_core(const writer *w, double *cells) {
  const shmb_tucker_model *model = &w->p.tucker;
  const int64_t count = shmb_core_cells_(model);
  for (int64_t n = 0; cells && n < count; n++) {
    int64_t place = 0, rest = n;
    for (int k = 0; k < model->order; k++)
      place = place * model->ranks[k] + rest % model->ranks[k], rest /= model->ranks[k];
    cells[n] = model->core[place];
  }
  return count;
}
