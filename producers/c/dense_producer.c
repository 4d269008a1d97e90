/* Computes a smooth field straight into two dense parts, and asks for a model of each family.
 *
 *   c-dense-producer META [fortran]
 */
#include "shmbridge.h"

#include <math.h>

static const int64_t shape[] = {30, 12, 20};

static double field(const shmb_part *part, int64_t n, int64_t *cell) {
  for (int k = 0; k < 3; k++) cell[k] = shmb_index(part, k, n);
  return 1.0 / (double)(1 + cell[0] + 2 * cell[1] + 3 * cell[2]);
}

static double cp_value(const shmb_model *model, const int64_t *cell) {
  double sum = 0;
  for (int64_t r = 0; r < model->rank; r++) {
    double term = model->weights[r];
    for (int k = 0; k < 3; k++) term *= model->factors[k][cell[k] * model->rank + r];
    sum += term;
  }
  return sum;
}

/* Of the last reply, whichever kind it is. */
static double model_value(const shmb_producer *p, const int64_t *cell) {
  if (p->tucker.order) return shmb_tucker_value(&p->tucker, cell);
  return p->ht.count ? shmb_ht_value(&p->ht, cell) : cp_value(&p->model, cell);
}

static double relative_error(const shmb_producer *p) {
  double data = 0, residual = 0;
  int64_t cell[3];
  for (const shmb_part *part = p->parts; part < p->parts + p->part_count; part++)
    for (int64_t n = 0; n < part->nnz; n++) {
      double value = field(part, n, cell);
      data += value * value;
      residual += pow(value - model_value(p, cell), 2);
    }
  return sqrt(residual / data);
}

static shmb_status produce(shmb_producer *p, const char *meta, int storage) {
  const char *requests[] = {"rank: 3\nmax_iters: 20\ntol: 0\n", "method: ht\ntol: 1e-8\n",
                            "method: tucker\nrank: [4, 2, 3]\n"};
  const char *names[] = {"cp", "ht", "tucker"};
  const int64_t starts[2][3] = {{0, 0, 0}, {17, 0, 0}}, stops[2][3] = {{17, 12, 20}, {30, 12, 20}};
  shmb_layout layout = {0, SHMB_F64, storage, 0, NULL};
  int64_t cell[3];
  shmb_status status = shmb_producer_open(p, NULL, 0);
  if (!status) status = shmb_begin_parts(p, 3, shape, layout);
  for (int i = 0; !status && i < 2; i++) {
    status = shmb_add_dense_part(p, starts[i], stops[i]);
    for (int64_t n = 0; !status && n < p->parts[i].nnz; n++)
      ((double *)p->parts[i].values)[n] = field(&p->parts[i], n, cell);
  }
  if (!status) status = shmb_publish(p, meta, 1, NULL);
  for (int i = 0; !status && i < 3; i++) {
    status = shmb_ask(p, requests[i], NULL);
    if (!status) status = shmb_wait(p, 600);
    if (!status) printf("%s: error %.12g\n", names[i], relative_error(p));
  }
  return status;
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > 3 || (argc == 3 && strcmp(argv[2], "fortran")))
    return fprintf(stderr, "usage: %s META [fortran]\n", argv[0]), 2;
  shmb_producer p;
  shmb_status status = produce(&p, argv[1], argc == 3 ? SHMB_DENSE_FORTRAN : SHMB_DENSE_C);
  if (status) fprintf(stderr, "producer: %s\n", p.error);
  shmb_producer_close(&p);
  return status != SHMB_OK;
}
