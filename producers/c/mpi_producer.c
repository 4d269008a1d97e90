/* Publish a FROSTT file from many MPI procs. Each writes its own parts, on its own node, and gets the model there. */
#include "example.h"

#include "shmbridge_mpi.h"

static shmb_status produce(shmb_producer *p, MPI_Comm comm, const options *o, int proc, int procs) {
  frostt_summary tensor;
  shmb_model guess = {0};
  const int first = proc * o->parts;
  shmb_status status = shmb_mpi_start(p, comm);
  if (status) return status;
  status = frostt_summarise(p, o->tensor, &tensor);
  if (!status) status = frostt_load(p, o->tensor, &tensor, o->layout, first, first + o->parts, procs * o->parts);
  if (!status) status = make_guess(p, o, &tensor, &guess);
  status = shmb_mpi_agree(p, comm, status);
  if (!status) status = shmb_mpi_publish(p, comm, o->meta);
  if (!status) status = shmb_mpi_ask(p, comm, o->request, &guess);
  free((void *)guess.weights);
  return status ? status : shmb_mpi_wait(p, comm, 600);
}

int main(int argc, char **argv) {
  options o;
  shmb_producer p;
  int proc, procs;
  double sums[2];
  if (!parse_options(argc, argv, &o)) return 2;
  MPI_Init(&argc, &argv);
  MPI_Comm comm; /* without any consumers of the same launch */
  MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
  MPI_Comm_rank(comm, &proc);
  MPI_Comm_size(comm, &procs);

  shmb_status status = produce(&p, comm, &o, proc, procs);
  if (!status) {
    sum_entries(&p, sums);
    MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE, MPI_SUM, comm);
    if (!proc) show_model(&p.model, sums);
  } else if (!proc) {
    fprintf(stderr, "producer: %s\n", p.error);
  }
  shmb_mpi_close(&p, comm);
  MPI_Finalize();
  return exit_status(status);
}
