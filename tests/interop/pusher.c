/* Exercises the buffers of shmbridge.h for the tests: pusher MODE BUFFERS. Step t holds (t + 1)(i + 1)(j + 2). */
#include "shmbridge.h"

static shmb_producer p;
static double patience = 60;

static void fill(int step) {
  for (int64_t n = 0; n < p.parts->nnz; n++) {
    const int is_dense = shmb_is_dense(&p.parts->info);
    const int64_t cell[] = {is_dense ? shmb_index(p.parts, 0, n) : n / 3, is_dense ? shmb_index(p.parts, 1, n) : n % 3};
    shmb_set_entry(p.parts, n, cell, (double)((step + 1) * (cell[0] + 1) * (cell[1] + 2)));
  }
}

static shmb_status told(shmb_status status) {
  if (status) printf("%d %s\n", status, p.error);
  return status;
}

static void push(int step) {
  char label[20];
  snprintf(label, sizeof label, "t%d", step);
  while (told(shmb_push(&p, label, patience))) continue;
  if (p.previous_count && shmb_is_dense(&p.previous->info)) *(double *)p.previous->padded = NAN;
}

/* The fit goes on until somebody stops it. */
static int ask_without_end(void) {
  fill(0);
  shmb_status status = told(shmb_ask(&p, "rank: 1\ntol: 0\nmax_iters: 1000000000\nsave: saved.npz\n", NULL));
  if (!status) status = told(shmb_wait(&p, 60));
  return (int)(shmb_producer_close(&p) | status);
}

/* With one buffer, a push returns only once its step is taken. */
static void push_and_idle(void) {
  for (int step = 0; step < 4; step++) fill(step), push(step);
  puts("idle");
  pause();
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (argc != 3) return 9;
  const char *mode = argv[1];
  const int is_sparse = !strcmp(mode, "sparse"), is_endless = !strcmp(mode, "endless");
  const int has_rounds = is_endless || !strcmp(mode, "rounds");
  const shmb_field field = {.order = 2,
                            .shape = {4, 3},
                            .ghosts = {!is_sparse, 2 * !is_sparse},
                            .names = {"row \"a\"\n", "column"},
                            .layout = {.storage = is_sparse ? SHMB_MODES_BY_NNZ : SHMB_DENSE_FORTRAN},
                            .nnz = 3,
                            .buffers = atoi(argv[2]),
                            .when_full = !strcmp(mode, "skip"),
                            .stream = has_rounds ? NULL : "rank: 1\nsave: saved.npz\n"};
  shmb_status status = told(shmb_open(&p, "x.meta", &field));
  if (!status && !strcmp(mode, "alone")) return patience = 0, push(0), push(1), (int)told(shmb_producer_close(&p));
  if (!status && is_endless) return ask_without_end();
  if (!status && !strcmp(mode, "idle")) push_and_idle();
  const shmb_layout weighted = {SHMB_I64, SHMB_F64, SHMB_NNZ_BY_MODES | SHMB_CELL_WEIGHTS, 0, NULL};
  if (!status && is_sparse && shmb_begin_parts(&p, 2, field.shape, weighted) != SHMB_BAD_INPUT) return 7;
  for (int step = 0; !status && step < 8; step++) {
    if (is_sparse && step)
      status = shmb_begin_parts(&p, 2, field.shape, (shmb_layout){SHMB_I32, SHMB_F32, SHMB_NNZ_BY_MODES, 0, NULL});
    if (is_sparse && step && !status) status = shmb_add_part(&p, (int64_t[]){0, 0}, field.shape, step == 5 ? 0 : 12);
    fill(step);
    if (!strcmp(mode, "bad") && step % 3 == 2) *(double *)p.parts->values = INFINITY;
    if (!has_rounds) {
      push(step);
      continue;
    }
    while (step == 1 && shmb_state(&p) != SHMB_DONE) usleep(1000);
    if (step == 1 && !shmb_ask(&p, "rank: 1\n", NULL)) return 8; /* it would drop the reply */
    if (step && !(status = shmb_wait(&p, 60))) printf("%.3f\n", p.model.weights[0]);
    if (!status) status = shmb_ask(&p, "rank: 1\nsave: round-{round}.npz\n", NULL);
  }
  if (!strcmp(mode, "skip")) printf("skipped %d\n", (int)p.skipped);
  if (!strcmp(mode, "bad")) puts("pushed all");
  if (!status && !(status = shmb_wait(&p, 60)) && !(status = shmb_latest(&p)))
    printf("%d rows\n", (int)p.model.shape[0]);
  told(status);
  return (int)(told(shmb_producer_close(&p)) | status);
}
