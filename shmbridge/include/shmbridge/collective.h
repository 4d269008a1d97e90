/* The implementation of shmbridge_mpi.h. */

SHMB_API int shmb_proc_(MPI_Comm comm) {
  int proc;
  MPI_Comm_rank(comm, &proc);
  return proc;
}

SHMB_API shmb_status shmb_vote_(shmb_producer *p, const void *members, shmb_status status, int *yes) {
  const MPI_Comm comm = *(const MPI_Comm *)members;
  int votes[2] = {status ? shmb_proc_(comm) : INT32_MAX, *yes}, first = (int)status;
  MPI_Allreduce(MPI_IN_PLACE, votes, 2, MPI_INT, MPI_MIN, comm);
  *yes = votes[1];
  if (votes[0] == INT32_MAX) return SHMB_OK;
  MPI_Bcast(&first, 1, MPI_INT, votes[0], comm);
  MPI_Bcast(p->error, sizeof p->error, MPI_CHAR, votes[0], comm);
  return (shmb_status)first;
}

SHMB_API shmb_status shmb_mpi_agree(shmb_producer *p, MPI_Comm comm, shmb_status status) {
  int unused = 1;
  return shmb_vote_(p, &comm, status, &unused);
}

SHMB_API shmb_status shmb_mpi_start(shmb_producer *p, MPI_Comm comm) {
  const int proc = shmb_proc_(comm);
  char run[sizeof p->run];
  memset(p, 0, sizeof *p);
  SHMB_TRY_(shmb_mpi_agree(p, comm, proc ? SHMB_OK : shmb_producer_open(p, NULL, 0)));
  memcpy(run, p->run, sizeof run);
  MPI_Bcast(run, sizeof run, MPI_CHAR, 0, comm);
  return shmb_mpi_agree(p, comm, proc ? shmb_producer_open(p, run, proc) : SHMB_OK);
}

SHMB_API shmb_status shmb_agree_on_weights_(shmb_producer *p, MPI_Comm comm) {
  const int is_weighted = shmb_has_cell_weights_(&p->layout_);
  int found[2] = {p->part_count && is_weighted, p->part_count && !is_weighted};
  MPI_Allreduce(MPI_IN_PLACE, found, 2, MPI_INT, MPI_MAX, comm);
  if (!(found[0] && found[1])) return SHMB_OK;
  return shmb_say_(p->error, SHMB_BAD_INPUT, "every proc must give cell weights, or none");
}

SHMB_API shmb_status shmb_mpi_publish(shmb_producer *p, MPI_Comm comm, const char *path) {
  SHMB_TRY_(shmb_agree_on_weights_(p, comm));
  const char *mine = shmb_describe(p);
  const int proc = shmb_proc_(comm);
  SHMB_TRY_(shmb_mpi_agree(p, comm, mine ? SHMB_OK : SHMB_FAILURE));
  int size = (int)strlen(mine) + 1, longest, procs;
  MPI_Comm_size(comm, &procs);
  MPI_Allreduce(&size, &longest, 1, MPI_INT, MPI_MAX, comm);
  char *texts = (char *)calloc(proc ? 1 : (size_t)procs, (size_t)longest);
  const char **descriptions = (const char **)calloc((size_t)procs, sizeof *descriptions);
  shmb_status status = shmb_mpi_agree(p, comm, texts && descriptions ? SHMB_OK : shmb_out_of_memory_(p->error));
  if (!status) {
    memcpy(texts, mine, (size_t)size);
    MPI_Gather(proc ? texts : MPI_IN_PLACE, longest, MPI_CHAR, texts, longest, MPI_CHAR, 0, comm);
    for (int writer = 0; !proc && writer < procs; writer++)
      descriptions[writer] = texts + (size_t)writer * (size_t)longest;
    status = shmb_mpi_agree(p, comm, proc ? SHMB_OK : shmb_publish(p, path, procs, descriptions));
  }
  free(texts), free(descriptions);
  return status;
}

/* READY is raised on writer 0 last, here and in shmb_mpi_ask. */
SHMB_API shmb_status shmb_mpi_begin_stream(shmb_producer *p, MPI_Comm comm, const char *request) {
  SHMB_TRY_(shmb_mpi_agree(p, comm, shmb_proc_(comm) ? shmb_begin_stream(p, request) : SHMB_OK));
  return shmb_mpi_agree(p, comm, shmb_proc_(comm) ? SHMB_OK : shmb_begin_stream(p, request));
}

SHMB_API shmb_status shmb_mpi_ask(shmb_producer *p, MPI_Comm comm, const char *request, const shmb_model *guess) {
  shmb_control_record record;
  shmb_status status = shmb_proc_(comm) || shmb_queue_(p) ? SHMB_OK : shmb_take_back_(p, &record); /* writer 0 first */
  if (!status && !shmb_proc_(comm) && !shmb_queue_(p)) status = shmb_commit_(p->error, &p->control_, &record);
  SHMB_TRY_(shmb_mpi_agree(p, comm, status));
  SHMB_TRY_(shmb_mpi_agree(p, comm, shmb_proc_(comm) ? shmb_ask(p, request, NULL) : SHMB_OK));
  return shmb_mpi_agree(p, comm, shmb_proc_(comm) ? SHMB_OK : shmb_ask(p, request, guess));
}

SHMB_API shmb_status shmb_mpi_open(shmb_producer *p, MPI_Comm comm, const char *path, const shmb_field *field) {
  SHMB_TRY_(shmb_mpi_start(p, comm));
  SHMB_TRY_(shmb_mpi_agree(p, comm, shmb_make_field_(p, field, 0)));
  int own[3] = {p->buffers_, p->skips_, !field->stream}, least[3], is_empty = 0;
  const char *fault = NULL;
  MPI_Allreduce(own, least, 3, MPI_INT, MPI_MIN, comm);
  for (int k = 0; k < field->order; k++) is_empty |= field->starts[k] == field->stops[k];
  MPI_Allreduce(MPI_IN_PLACE, &is_empty, 1, MPI_INT, MPI_MIN, comm);
  if (is_empty) fault = "every proc's box is empty; set the field's starts and stops";
  if (memcmp(own, least, sizeof own))
    fault = "every proc must give the same buffers and when_full, and all or none a stream";
  SHMB_TRY_(shmb_mpi_agree(p, comm, fault ? shmb_say_(p->error, SHMB_BAD_INPUT, "%s", fault) : SHMB_OK));
  SHMB_TRY_(shmb_mpi_publish(p, comm, path));
  return field->stream ? shmb_mpi_begin_stream(p, comm, field->stream) : SHMB_OK;
}

SHMB_API shmb_status shmb_mpi_push(shmb_producer *p, MPI_Comm comm, const char *label, double timeout) {
  const shmb_team_ team = {shmb_vote_, &comm};
  return shmb_push_as_(p, &team, label, timeout);
}

/* In a round, writer 0's state decides, but a consumer that fails can say why only on its own node. */
SHMB_API shmb_status shmb_mpi_wait(shmb_producer *p, MPI_Comm comm, double timeout) {
  const shmb_team_ team = {shmb_vote_, &comm};
  const int proc = shmb_proc_(comm);
  if (shmb_queue_(p)) return shmb_wait_for_steps_(p, &team, timeout);
  for (const double began = shmb_now_();; shmb_nap_(began, INFINITY)) {
    const int state = shmb_state(p), is_late = state == SHMB_READY && !(shmb_now_() - began < timeout);
    int is_over = state == SHMB_FAILED || (!proc && (state == SHMB_DONE || state == SHMB_WRITING || is_late));
    MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_MAX, comm);
    if (is_over) break;
  }
  SHMB_TRY_(shmb_mpi_agree(p, comm, proc && shmb_state(p) == SHMB_FAILED ? shmb_wait(p, 0) : SHMB_OK));
  shmb_status status = shmb_mpi_agree(p, comm, proc ? SHMB_OK : shmb_wait(p, 0));
  if (status == SHMB_TIMEOUT) shmb_say_timeout_(p, timeout);
  return status ? status : shmb_mpi_agree(p, comm, proc ? shmb_wait(p, 0) : SHMB_OK);
}

/* No writer leaves before all have had their steps taken. */
SHMB_API shmb_status shmb_mpi_close(shmb_producer *p, MPI_Comm comm) {
  const shmb_status status = shmb_mpi_agree(p, comm, shmb_drain_(p));
  shmb_unmap_(&p->stream_.queue);
  shmb_producer_close(p);
  return status;
}
