/* A simulation that streams into shmbridge. It computes in the shared arrays, and gets one model of all its steps.
 *
 *   mpiexec -n PROCS gray-scott META [N [STEPS]]
 */
#include "shmbridge_mpi.h"

#include "physics.h"

enum { TIME_STEPS_PER_PUSH = 20 };

int main(int argc, char **argv) {
  const int n = argc > 2 ? atoi(argv[2]) : 64, steps = argc > 3 ? atoi(argv[3]) : 100;
  if (argc < 2 || n < 1 || steps < 1) return fprintf(stderr, "usage: %s META [N [STEPS]]\n", argv[0]), 2;
  MPI_Init(&argc, &argv);
  MPI_Comm comm; /* without any consumers of the same launch */
  MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
  const slab s = own_slab(comm, n);

  const shmb_field field = {.order = 4, .shape = {2, n, n, n}, .names = {"chemical", "x", "y", "z"},
                            .starts = {0, s.first, 0, 0}, .stops = {2, s.first + s.planes, n, n},
                            .ghosts = {0, 1, 1, 1}, .buffers = 4,
                            .stream = "rank: 8\nnonneg: true\nsave: gray-scott.npz\n"};
  shmb_producer p;
  shmb_status status = shmb_mpi_open(&p, comm, argv[1], &field);
  for (int step = 0; !status && step < steps; step++) {
    if (step) advance(&s, p.previous->padded, p.parts->padded, TIME_STEPS_PER_PUSH);
    else seed(&s, p.parts->padded);
    status = shmb_mpi_push(&p, comm, NULL, 600);
  }
  if (!status) status = shmb_mpi_wait(&p, comm, 600);

  if (s.proc == 0 && status) fprintf(stderr, "gray-scott: %s\n", p.error);
  else if (s.proc == 0) printf("%" PRId64 " steps, largest weight %.6g\n", p.model.shape[0], p.model.weights[0]);
  shmb_mpi_close(&p, comm);
  free(s.scratch);
  MPI_Finalize();
  return status != SHMB_OK;
}
