/* What the two C producers share: their command line, their guess, and how they show a model. */
#include "frostt.h"

typedef struct {
  const char *tensor, *meta;
  int rank, iterations, parts;
  shmb_layout layout;
  char request[80];
} options;

static int position_in(const char *word, const char *const *words) {
  for (int i = 0; words[i]; i++)
    if (!strcmp(word, words[i])) return i;
  return -1;
}

static int parse_options(int argc, char **argv, options *o) {
  static const char *const types[] = {"", "i32", "u32", "i64", "u64", "f32", "f64", NULL};
  static const char *const storages[] = {"", "modes-by-nnz", "nnz-by-modes", NULL};
  int good = argc >= 3 && argc % 2;
  *o = (options){
      good ? argv[1] : "", good ? argv[2] : "", 16, 20, 1, {SHMB_I64, SHMB_F64, SHMB_NNZ_BY_MODES, 0, NULL}, ""};
  for (int i = 3; good && i < argc; i += 2) {
    char *end;
    long long number = strtoll(argv[i + 1], &end, 10);
    int is_count = !*end && 1 <= number && number <= 65536;
    if (!strcmp(argv[i], "--rank") && is_count) o->rank = (int)number;
    else if (!strcmp(argv[i], "--max-iters") && is_count) o->iterations = (int)number;
    else if (!strcmp(argv[i], "--parts") && is_count) o->parts = (int)number;
    else if (!strcmp(argv[i], "--base") && !*end) o->layout.base = number;
    else if (!strcmp(argv[i], "--index")) o->layout.index_type = position_in(argv[i + 1], types);
    else if (!strcmp(argv[i], "--value")) o->layout.value_type = position_in(argv[i + 1], types);
    else if (!strcmp(argv[i], "--storage")) o->layout.storage = position_in(argv[i + 1], storages);
    else good = 0;
  }
  snprintf(o->request, sizeof o->request, "method: als\nrank: %d\nmax_iters: %d\ntol: 0\n", o->rank, o->iterations);
  if (!good)
    fprintf(stderr,
            "usage: %s TENSOR.tns META [--rank R] [--max-iters N] [--parts P] [--base B]\n"
            "  [--index i32|u32|i64|u64] [--value f32|f64] [--storage modes-by-nnz|nnz-by-modes]\n",
            argv[0]);
  return good;
}

/* The same in every example, so that all consumers reach the same model. Free its `weights` afterwards. */
static shmb_status make_guess(shmb_producer *p, const options *o, const frostt_summary *tensor, shmb_model *result) {
  shmb_model guess = {.order = tensor->order, .rank = o->rank};
  int64_t rows = 1;
  for (int k = 0; k < tensor->order; k++) rows += guess.shape[k] = tensor->shape[k];
  double *entries = calloc((size_t)rows, sizeof(double) * (size_t)o->rank), *next = entries;
  if (!entries) return strcpy(p->error, "the model is too large for memory"), SHMB_BAD_INPUT;
  guess.weights = next;
  for (int r = 0; r < o->rank; r++) *next++ = 1;
  for (int k = 0; k < tensor->order; k++) {
    guess.factors[k] = next;
    for (int64_t i = 0; i < tensor->shape[k]; i++)
      for (int r = 0; r < o->rank; r++) *next++ = 1 + sin((double)(i + 1) * (r + 1) + k);
  }
  *result = guess;
  return SHMB_OK;
}

/* The fit, 1 - |X - M| / |X|, needs these sums over a writer's own entries: x squared, and x times the model. */
static void sum_entries(const shmb_producer *p, double sums[2]) {
  const shmb_model *model = &p->model;
  sums[0] = sums[1] = 0;
  for (const shmb_part *part = p->parts; part < p->parts + p->part_count; part++)
    for (int64_t n = 0; n < part->nnz; n++) {
      sums[0] += shmb_value(part, n) * shmb_value(part, n);
      for (int64_t r = 0; r < model->rank; r++) {
        double term = shmb_value(part, n) * model->weights[r];
        for (int k = 0; k < model->order; k++)
          term *= model->factors[k][(shmb_index(part, k, n) - part->info.base) * model->rank + r];
        sums[1] += term;
      }
    }
}

static void show_model(const shmb_model *model, const double sums[2]) {
  double residual = sums[0] - 2 * sums[1];
  for (int64_t r = 0; r < model->rank; r++)
    for (int64_t s = 0; s < model->rank; s++) {
      double term = model->weights[r] * model->weights[s];
      for (int k = 0; k < model->order; k++) {
        double product = 0;
        for (int64_t i = 0; i < model->shape[k]; i++)
          product += model->factors[k][i * model->rank + r] * model->factors[k][i * model->rank + s];
        term *= product;
      }
      residual += term;
    }
  printf("rank %" PRId64 ", fit %.12f\n", model->rank, 1 - sqrt(fmax(residual, 0) / sums[0]));
}

static int exit_status(shmb_status status) { return status == SHMB_BAD_INPUT ? 2 : status != SHMB_OK; }
