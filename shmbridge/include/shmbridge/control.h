/* Reading and changing a control record under its mutex. */

SHMB_API void shmb_leave_(const shmb_lease_ *control) { shmb_lock_(control->fd, F_UNLCK, SHMB_MUTEX_BYTE); }

/* Takes the mutex and reads. SHMB_TIMEOUT means that a stopped process held it for `patience` seconds. */
SHMB_API shmb_status shmb_enter_(char *error, const char *run, const shmb_lease_ *control, shmb_control_record *record,
                                 double patience) {
  shmb_name_ name = shmb_name_of_(run, control->writer, "control");
  shmb_status status;
  if (!shmb_is_open_(control)) return shmb_say_(error, SHMB_BAD_INPUT, "the handle is not open in this process");
  for (double began = shmb_now_(); !shmb_lock_(control->fd, F_WRLCK, SHMB_MUTEX_BYTE);)
    if (!shmb_nap_(began, patience)) return shmb_say_(error, SHMB_TIMEOUT, "a stopped process holds %s", name.path);
  if (pread(control->fd, record, sizeof *record, 0) != (ssize_t)sizeof *record)
    status = shmb_say_(error, SHMB_BAD_INPUT, "%s: expected %zu bytes", name.path, sizeof *record);
  else status = shmb_expect_(error, name.path, &record->header, shmb_header_(name, SHMB_CONTROL, sizeof *record));
  if (!status && (record->state < SHMB_WRITING || record->state > SHMB_FAILED))
    status =
        shmb_say_(error, SHMB_BAD_INPUT, "%s: expected a state from 1 to 5, found %" PRIu32, name.path, record->state);
  if (status) shmb_leave_(control);
  return status;
}

/* A writer's look at its own record. */
SHMB_API shmb_status shmb_peek_(shmb_producer *p, shmb_control_record *record) {
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, record, INFINITY));
  shmb_leave_(&p->control_);
  return SHMB_OK;
}

/* Writes back all but `closed`, and releases the mutex. */
SHMB_API shmb_status shmb_commit_(char *error, const shmb_lease_ *control, const shmb_control_record *record) {
  const ssize_t head = offsetof(shmb_control_record, closed), rest = offsetof(shmb_control_record, round);
  const ssize_t tail = (ssize_t)sizeof *record - rest;
  int whole = pwrite(control->fd, (const char *)record + rest, (size_t)tail, rest) == tail &&
              pwrite(control->fd, record, (size_t)head, 0) == head;
  shmb_leave_(control);
  return whole ? SHMB_OK : shmb_say_(error, SHMB_FAILURE, "cannot write the state");
}
