/* Publish a FROSTT file from many MPI procs. Each writes its own parts, on its own node, and gets the model there. */
#include "example.h"

#include <mpi.h>

static shmb_producer p;
static int proc, procs;

/* If any proc has failed, the first of them says why, and all leave together. It waits without using a core. */
static void together(shmb_status status) {
  int mine[2] = {status ? proc : procs, exit_status(status)}, first[2], done = 0;
  MPI_Request request;
  MPI_Iallreduce(mine, first, 1, MPI_2INT, MPI_MINLOC, MPI_COMM_WORLD, &request);
  while (MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done) usleep(1000);
  if (first[0] == procs) return;
  if (first[0] == proc) fprintf(stderr, "producer %d: %s\n", proc, p.error);
  shmb_producer_close(&p);
  MPI_Finalize();
  exit(first[1]);
}

/* Writer 0 collects every writer's description, and writes the metadata. */
static void publish(const char *meta) {
  const char *mine = shmb_describe(&p);
  together(mine ? SHMB_OK : SHMB_FAILURE);
  int size = (int)strlen(mine) + 1, longest;
  MPI_Allreduce(&size, &longest, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  char *texts = calloc(proc ? 1 : (size_t)procs, (size_t)longest);
  const char **descriptions = calloc((size_t)procs, sizeof *descriptions);
  together(texts && descriptions ? SHMB_OK : (strcpy(p.error, "out of memory"), SHMB_FAILURE));
  memcpy(texts, mine, (size_t)size);
  MPI_Gather(proc ? texts : MPI_IN_PLACE, longest, MPI_CHAR, texts, longest, MPI_CHAR, 0, MPI_COMM_WORLD);
  for (int writer = 0; !proc && writer < procs; writer++)
    descriptions[writer] = texts + (size_t)writer * (size_t)longest;
  shmb_status status = proc ? SHMB_OK : shmb_publish(&p, meta, procs, descriptions);
  free(texts);
  free(descriptions);
  together(status);
}

/* Writer 0's state decides, but a consumer that fails can say why only on its own node. */
static void wait_for_model(double timeout) {
  for (double began = MPI_Wtime();; usleep(2000)) {
    int state = shmb_state(&p);
    int over = state == SHMB_FAILED ||
               (!proc && (state == SHMB_DONE || (state == SHMB_READY && MPI_Wtime() > began + timeout)));
    MPI_Allreduce(MPI_IN_PLACE, &over, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (over) break;
  }
  together(proc && shmb_state(&p) == SHMB_FAILED ? shmb_wait(&p, 0) : SHMB_OK);
  together(proc ? SHMB_OK : shmb_wait(&p, 0));
  together(proc ? shmb_wait(&p, 0) : SHMB_OK);
}

int main(int argc, char **argv) {
  options o;
  frostt_summary tensor;
  char run[sizeof p.run];
  double sums[2];
  if (!parse_options(argc, argv, &o)) return 2;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &proc);
  MPI_Comm_size(MPI_COMM_WORLD, &procs);

  together(proc ? SHMB_OK : shmb_producer_open(&p, NULL, 0));
  memcpy(run, p.run, sizeof run);
  MPI_Bcast(run, sizeof run, MPI_CHAR, 0, MPI_COMM_WORLD);
  together(proc ? shmb_producer_open(&p, run, proc) : SHMB_OK);
  together(frostt_summarise(&p, o.tensor, &tensor));
  together(frostt_load(&p, o.tensor, &tensor, o.layout, proc * o.parts, (proc + 1) * o.parts, procs * o.parts));
  publish(o.meta);

  together(proc ? shmb_ask(&p, o.request, NULL) : SHMB_OK); /* READY is raised on writer 0 last */
  together(proc ? SHMB_OK : ask_with_guess(&p, &o, &tensor));
  wait_for_model(600);

  sum_entries(&p, sums);
  MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (!proc) show_model(&p.model, sums);
  shmb_producer_close(&p);
  MPI_Finalize();
  return 0;
}
