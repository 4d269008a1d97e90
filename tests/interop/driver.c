/* Exercises shmbridge.h for the tests: driver MODE META */
#include "shmbridge.h"

#include <sys/wait.h>

static shmb_producer p;
static shmb_consumer c;
static int takes_weights;

static shmb_status take_round(const char *meta, double timeout) {
  shmb_round round;
  shmb_status status = shmb_attach(&c, meta, timeout);
  c.takes_cell_weights = takes_weights;
  if (!status) status = shmb_claim(&c, timeout, &round);
  if (!status) status = shmb_join(&c, &round);
  for (int n = 0; !status && n < c.part_count; n++) status = shmb_check_part(&c, &c.parts[n]);
  return status;
}

/* Prints every entry, 0-based, with its weight if those are taken, and whether shmb_find leads back to it. */
static void dump(void) {
  for (const shmb_part *part = c.parts; part < c.parts + c.part_count; part++)
    for (int64_t n = 0; n < part->nnz; n++) {
      int64_t cell[SHMB_MAX_MODES];
      for (int k = 0; k < c.order; k++) printf("%" PRId64 " ", (cell[k] = shmb_index(part, k, n)) - c.base);
      if (takes_weights) printf("%.17g ", shmb_cell_weight(part, n));
      printf("%.17g %d\n", shmb_value(part, n), n % 997 || shmb_find(part, cell) == n);
    }
}

static shmb_status consume(const char *mode, const char *meta) {
  shmb_status status = take_round(meta, 60);
  if (!status && !strcmp(mode, "hold")) {
    puts("holding");
    while (!(status = shmb_check_producer(&c))) usleep(10000);
  }
  if (!status) dump(), status = shmb_reply(&c, &c.guess);
  if (status) shmb_fail(&c, 0, status, c.error), puts(c.error);
  shmb_consumer_close(&c);
  return status;
}

/* A 4 x 3 tensor with one entry in each of its first `nnz` rows. */
static shmb_status fill(const char *meta, int64_t nnz) {
  const int64_t shape[] = {4, 3}, starts[] = {1, 1}, stops[] = {5, 4};
  const uint8_t order[] = {0, 1};
  shmb_status status = shmb_begin_parts(&p, 2, shape, (shmb_layout){SHMB_I32, SHMB_F64, SHMB_MODES_BY_NNZ, 1, order});
  if (!status) status = shmb_add_part(&p, starts, stops, nnz);
  for (int64_t n = 0; !status && n < nnz; n++) shmb_set_entry(p.parts, n, (int64_t[]){n + 1, 2}, 1);
  return status ? status : shmb_publish(&p, meta, 1, NULL);
}

static void show_round(const char *request, const shmb_model *guess, double timeout) {
  shmb_status status = shmb_ask(&p, request, guess);
  if (!status) status = shmb_wait(&p, timeout);
  if (status) printf("%d %s\n", status, p.error);
  else printf("weight squared %.6f\n", p.model.weights[0] * p.model.weights[0]);
}

static shmb_status produce(const char *mode, const char *meta) {
  const int64_t corner[] = {1, 1}, beyond[] = {6, 2}, near[] = {2, 2};
  shmb_status status = shmb_producer_open(&p, NULL, 0);
  if (!status) status = fill(meta, 3);
  if (status) {
    puts(p.error);
  } else if (!strcmp(mode, "rounds")) {
    show_round("rank: 1\n", NULL, 60);
    ((double *)p.parts->values)[shmb_find(p.parts, (int64_t[]){2, 2})] = 3;
    show_round("", &p.model, 60);
    show_round("loss: bernoulli-odds\nrank: 1\n", NULL, 60);
    status = fill(meta, 4);
    show_round("rank: 1\n", NULL, 60);
  } else if (!strcmp(mode, "writes")) {
    status = shmb_ask(&p, "rank: 1\n", NULL);
    ((double *)p.parts->values)[2] = 5;
    puts("written");
    printf("%d %s\n", shmb_wait(&p, 60), p.error);
    show_round("rank: 1\n", NULL, 60);
  } else if (!strcmp(mode, "mistakes")) {
    printf("%d %s\n", shmb_wait(&p, 0), p.error);
    printf("%d %s\n", shmb_add_part(&p, corner, beyond, 1), p.error);
    printf("%d %s\n", shmb_add_part(&p, corner, near, 2), p.error);
    printf("%d %s\n", shmb_add_part(&p, corner, near, 1), p.error);
    printf("%d\n", shmb_find(p.parts, near) == 1 && shmb_find(p.parts, corner) == -1);
    if (!fork()) { /* closing the inherited handle must harm neither the parent's run nor the child's own */
      shmb_producer own;
      shmb_producer_open(&own, NULL, 0);
      shmb_producer_close(&p);
      printf("state %d\n", shmb_state(&own));
      shmb_producer_close(&own);
      _exit(0);
    }
    wait(NULL);
    show_round("", &p.model, 0);
    show_round("", NULL, 0.01);
  } else {
    if (!fork()) sleep(1000); /* a child that outlives us must not keep the lease */
    puts("holding");
    show_round("rank: 1\n", NULL, 60);
  }
  shmb_producer_close(&p);
  return status;
}

/* A 4 x 3 tensor with ghosts. Entry n is 1 + n^2 mod 7, and has the weight n, but the first keeps its weight of 1. */
static shmb_status produce_weighted(const char *meta) {
  const shmb_field field = {
      .order = 2, .shape = {4, 3}, .ghosts = {1, 2}, .layout = {.value_type = SHMB_F32, .storage = SHMB_CELL_WEIGHTS}};
  shmb_status status = shmb_open(&p, meta, &field);
  if (status) return shmb_producer_close(&p), status;
  for (int n = 0; n < 12; n++) shmb_set_entry(p.parts, n, NULL, 1 + n * n % 7);
  for (int n = 1; n < 12; n++) shmb_set_cell_weight(p.parts, n, n);
  printf("%d %d\n", shmb_set_cell_weight(p.parts, 0, 1e-50), shmb_set_cell_weight(p.parts, 0, 1e50));
  printf("%d %s\n", shmb_begin_stream(&p, "rank: 1\n"), p.error);
  status = shmb_ask(&p, "rank: 1\n", NULL);
  shmb_set_cell_weight(p.parts, 11, 20);
  puts("written");
  printf("%d %s\n", shmb_wait(&p, 60), p.error);
  show_round("rank: 1\ntol: 1e-12\nsave: saved.npz\n", NULL, 60);
  shmb_producer_close(&p);
  return status;
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (argc != 3) return 9;
  takes_weights = !strcmp(argv[1], "dump-weights") || !strcmp(argv[1], "probe");
  if (!strcmp(argv[1], "weighted")) return (int)produce_weighted(argv[2]);
  if (!strncmp(argv[1], "dump", 4) || !strcmp(argv[1], "hold")) return (int)consume(argv[1], argv[2]);
  if (strcmp(argv[1], "probe")) return (int)produce(argv[1], argv[2]);
  while (getchar() != EOF) { /* one whole attach for each byte of input */
    printf("%d\n", take_round(argv[2], 0));
    shmb_consumer_close(&c);
  }
  return 0;
}
