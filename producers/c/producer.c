/* Publish a FROSTT file from one process, wait for a consumer, and check the model that it hands back. */
#include "example.h"

int main(int argc, char **argv) {
  options o;
  frostt_summary tensor;
  shmb_producer p;
  shmb_model guess = {0};
  double sums[2];
  if (!parse_options(argc, argv, &o)) return 2;

  shmb_status status = shmb_producer_open(&p, NULL, 0);
  if (!status) status = frostt_summarise(&p, o.tensor, &tensor);
  if (!status) status = frostt_load(&p, o.tensor, &tensor, o.layout, 0, o.parts, o.parts);
  if (!status) status = shmb_publish(&p, o.meta, 1, NULL);
  if (!status) status = make_guess(&p, &o, &tensor, &guess);
  if (!status) status = shmb_ask(&p, o.request, &guess);
  free((void *)guess.weights);
  if (!status) status = shmb_wait(&p, 600);
  if (status) {
    fprintf(stderr, "producer: %s\n", p.error);
  } else {
    sum_entries(&p, sums);
    show_model(&p.model, sums);
  }
  shmb_producer_close(&p);
  return exit_status(status);
}
