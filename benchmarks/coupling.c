/* The Gray-Scott simulation with a choice of what becomes of its steps, for coupling.py. */
#include "shmbridge.h"

#include "../examples/gray-scott/physics.h"

/* Pushes to `meta`; or else computes in private arrays, and passes each step to `deliver` unless that is NULL.
 * Returns the seconds of all steps but the first, and puts those of each hand-off into `seconds`. */
double simulate(int n, int steps, int every, const char *meta, void (*deliver)(double *), double *seconds) {
  const slab s = own_slab(MPI_COMM_WORLD, n);
  const shmb_field field = {
      .order = 4, .shape = {2, n, n, n}, .ghosts = {0, 1, 1, 1}, .buffers = 4, .stream = "rank: 8\nnonneg: true\n"};
  double *private = calloc(4 * s.size, sizeof *private), *before = NULL, began = 0;
  shmb_producer p;
  if (!private || (meta && shmb_open(&p, meta, &field))) abort();
  for (int step = 0; step < steps; step++) {
    double *now = meta ? p.parts->padded : private + (size_t)(step % 2) * 2 * s.size;
    if (step) advance(&s, before, now, every);
    else seed(&s, now);
    seconds[step] = -MPI_Wtime();
    if (meta && shmb_push(&p, NULL, 600)) abort();
    if (deliver) deliver(now);
    seconds[step] += MPI_Wtime(), before = now;
    if (!step && meta && shmb_wait(&p, 600)) abort(); /* until the consumer has started */
    if (!step) began = MPI_Wtime();
  }
  const double spent = MPI_Wtime() - began;
  if (meta) shmb_producer_close(&p);
  free(private), free(s.scratch);
  return spent;
}
