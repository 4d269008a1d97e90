/* A consumer process's life: attaching, and claiming, joining and ending rounds. */

SHMB_API void shmb_consumer_close(shmb_consumer *c) {
  while (c->writers_here) shmb_drop_(&c->controls_[--c->writers_here]);
  free(c->controls_);
  c->controls_ = NULL, c->decides = 0;
  shmb_unmap_(&c->guess_mapping_);
  shmb_free_parts_(&c->parts, &c->part_count);
}

/* Takes the users lease on every writer of this node, in order. */
SHMB_API shmb_status shmb_open_controls_(shmb_consumer *c) {
  if (!(c->controls_ = (shmb_lease_ *)calloc((size_t)c->writers, sizeof *c->controls_)))
    return shmb_out_of_memory_(c->error);
  c->node = c->writers;
  for (int writer = 0; writer < c->writers; writer++) {
    shmb_lease_ *control = &c->controls_[c->writers_here];
    shmb_name_ name = shmb_name_of_(c->run, control->writer = (uint32_t)writer, "control");
    if (!shmb_hold_(control, shmb_open_own_(name.path, O_RDWR))) {
      if (errno != ENOENT) return shmb_say_(c->error, SHMB_BAD_INPUT, "cannot open %s: %s", name.path, strerror(errno));
    } else if (!shmb_is_held_(control->fd, SHMB_OWNER_BYTE) || /* a lease on a dead run would hinder its sweep */
               (shmb_lock_(control->fd, F_RDLCK, SHMB_USERS_BYTE) && shmb_is_at_(control->fd, name.path))) {
      if (!c->writers_here++) c->node = writer, c->decides = !writer;
    } else {
      shmb_drop_(control);
    }
  }
  return SHMB_OK;
}

SHMB_API shmb_status shmb_attach(shmb_consumer *c, const char *path, double timeout) {
  const char *why = "it does not exist yet";
  double began = shmb_now_();
  memset(c, 0, sizeof *c);
  do {
    int version = 0, fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == ENOENT) continue;
    if (fd < 0) return shmb_say_(c->error, SHMB_BAD_INPUT, "cannot open %s: %s", path, strerror(errno));
    int lines = shmb_first_lines_(fd, &version, c->run, &c->writers), held = shmb_is_held_(fd, 0);
    close(fd);
    if (lines && version != SHMB_VERSION)
      return shmb_say_(c->error, SHMB_BAD_INPUT, "%s: expected format version 1, found %d", path, version);
    if (lines != 3 || c->writers < 1 || c->writers > SHMB_MAX_PARTS)
      return shmb_say_(c->error, SHMB_BAD_INPUT, "%s is not shmbridge metadata", path);
    SHMB_TRY_(shmb_open_controls_(c));
    if (c->writers_here ? shmb_is_held_(c->controls_[0].fd, SHMB_OWNER_BYTE) : held) return SHMB_OK;
    shmb_consumer_close(c);
    why = "it was left by a run that has ended";
  } while (shmb_nap_(began, timeout));
  return shmb_say_(c->error, SHMB_TIMEOUT, "no producer published %s within %g s: %s", path, timeout, why);
}

/* As shmb_enter_, but it fails, without the mutex, if the writer has gone. */
SHMB_API shmb_status shmb_enter_live_(shmb_consumer *c, const shmb_lease_ *control, shmb_control_record *record,
                                      double patience) {
  int alive = shmb_is_held_(control->fd, SHMB_OWNER_BYTE);
  shmb_status status = shmb_enter_(c->error, c->run, control, record, patience);
  if (status && (alive || status != SHMB_TIMEOUT)) return status;
  if (!status && alive && !record->closed) return SHMB_OK;
  shmb_leave_(control);
  return !status && record->closed ? shmb_say_(c->error, SHMB_CLOSED, "the producer closed the tensor")
                                   : shmb_say_(c->error, SHMB_FAILURE, "the producer died");
}

/* Releases the mutex if the round is no longer ours. */
SHMB_API shmb_status shmb_require_running_(shmb_consumer *c, const shmb_lease_ *control,
                                           const shmb_control_record *record) {
  if (record->ticket == c->round.ticket && record->state == SHMB_RUNNING) return SHMB_OK;
  shmb_leave_(control);
  if (record->ticket == c->round.ticket && record->state == SHMB_FAILED)
    return shmb_say_(c->error, SHMB_FAILURE, "%.1024s", record->message);
  return shmb_say_(c->error, SHMB_FAILURE, "the producer withdrew round %" PRIu64, c->round.number);
}

SHMB_API shmb_status shmb_claim(shmb_consumer *c, double timeout, shmb_round *round) {
  shmb_control_record record;
  double began = shmb_now_();
  memset(round, 0, sizeof *round);
  if (!c->decides)
    return shmb_say_(c->error, SHMB_BAD_INPUT, "the producer's first segments are on another node, or were removed");
  do {
    shmb_status status = shmb_enter_live_(c, c->controls_, &record, 0.5);
    if (status == SHMB_TIMEOUT) continue;
    SHMB_TRY_(status);
    if (record.state != SHMB_WRITING && record.state != SHMB_DONE && record.round > c->round.number &&
        shmb_lock_(c->controls_->fd, F_WRLCK, SHMB_CLAIM_BYTE)) {
      record.state = SHMB_RUNNING;
      round->number = record.round, round->ticket = ++record.ticket, round->generation = record.generation;
      round->has_guess = record.has_guess;
      memcpy(round->run, c->run, sizeof c->run), memcpy(round->request, record.request, sizeof record.request);
      c->round = *round;
      return shmb_commit_(c->error, c->controls_, &record);
    }
    shmb_leave_(c->controls_);
  } while (shmb_nap_(began, timeout));
  return shmb_say_(c->error, SHMB_TIMEOUT, "no round was on offer within %g s", timeout);
}

/* Whether a part's arrays are aligned, inside its segment and apart. The rest of its header has been checked. */
SHMB_API int shmb_arrays_fit_(const shmb_part *part) {
  const shmb_part_header *info = &part->info;
  const uint64_t entry = shmb_coords_width_(info), numbers = shmb_numbers_size_(info);
  if (!shmb_fits_(&part->mapping_, info->values_offset, numbers, 1) || info->values_offset < sizeof *info) return 0;
  if (!entry) return 1;
  if (!shmb_fits_(&part->mapping_, info->coords_offset, info->nnz, entry) || info->coords_offset < sizeof *info)
    return 0;
  return info->coords_offset + info->nnz * entry <= info->values_offset ||
         info->values_offset + numbers <= info->coords_offset;
}

SHMB_API shmb_status shmb_map_part_(shmb_consumer *c, const shmb_control_record *record, uint32_t number) {
  shmb_part part;
  const shmb_part_header *info = &part.info;
  shmb_name_ name =
      shmb_name_of_(c->run, record->header.writer, "part-%" PRIu64 "-%" PRIu32, record->generation, number);
  memset(&part, 0, sizeof part);
  SHMB_TRY_(shmb_map_(c->error, &part.mapping_, name, SHMB_PART, &part.info, sizeof part.info));
  const char *fault = shmb_part_fault_(info, record);
  if (!fault && !shmb_arrays_fit_(&part)) fault = "aligned arrays that lie inside the segment, and apart";
  if (!fault) return shmb_append_(c->error, &c->parts, &c->part_count, part);
  shmb_unmap_(&part.mapping_);
  return shmb_say_(c->error, SHMB_BAD_INPUT, "%s: expected %s", name.path, fault);
}

/* A solver that was written without cell weights in mind must not fit their tensor as if it had none. */
SHMB_API shmb_status shmb_check_weighting_(shmb_consumer *c) {
  int weighted = 0;
  for (int n = 0; n < c->part_count; n++) weighted += shmb_has_cell_weights_(&c->parts[n].info);
  if (weighted && !c->takes_cell_weights)
    return shmb_say_(c->error, SHMB_BAD_INPUT, "this consumer takes no cell weights; shmbridge consume does");
  if (weighted && weighted < c->part_count)
    return shmb_say_(c->error, SHMB_BAD_INPUT, "expected cell weights in all parts or in none, found both kinds");
  return SHMB_OK;
}

SHMB_API shmb_status shmb_read_guess_(shmb_consumer *c, const shmb_control_record *record) {
  shmb_name_ name = shmb_name_of_(c->run, 0, "guess-%" PRIu64, c->round.number);
  shmb_table_ table;
  SHMB_TRY_(shmb_map_table_(c->error, &table, &c->guess_mapping_, name));
  return table.info.family == SHMB_FAMILY_CP ? shmb_read_cp_(&table, record, &c->guess) : shmb_refuse_table_(&table);
}

SHMB_API shmb_status shmb_join(shmb_consumer *c, const shmb_round *round) {
  shmb_control_record record;
  if (strcmp(round->run, c->run))
    return shmb_say_(c->error, SHMB_BAD_INPUT, "the processes attached to different runs");
  c->round = *round;
  if (shmb_setting(round, "steps"))
    return shmb_say_(c->error, SHMB_BAD_INPUT, "this consumer takes no pushed steps; shmbridge consume does");
  shmb_free_parts_(&c->parts, &c->part_count);
  shmb_unmap_(&c->guess_mapping_);
  memset(&c->guess, 0, sizeof c->guess);
  for (int w = 0; w < c->writers_here; w++) {
    const shmb_lease_ *control = &c->controls_[w];
    SHMB_TRY_(shmb_enter_live_(c, control, &record, INFINITY));
    if (record.ticket < c->round.ticket && record.state != SHMB_WRITING)
      record.state = SHMB_RUNNING, record.ticket = c->round.ticket;
    SHMB_TRY_(shmb_require_running_(c, control, &record));
    SHMB_TRY_(shmb_commit_(c->error, control, &record));
    SHMB_TRY_(shmb_check_shape_(c->error, record.order, record.shape, record.base));
    if (!w) c->order = (int)record.order, c->base = record.base, memcpy(c->shape, record.shape, sizeof c->shape);
    if (record.round != c->round.number || record.generation != c->round.generation || record.parts > SHMB_MAX_PARTS ||
        (int)record.order != c->order || record.base != c->base ||
        memcmp(c->shape, record.shape, sizeof *c->shape * record.order))
      return shmb_say_(c->error, SHMB_BAD_INPUT, "writer %" PRIu32 " disagrees on the round, the parts or the shape",
                       control->writer);
    for (uint32_t number = 0; number < record.parts; number++) SHMB_TRY_(shmb_map_part_(c, &record, number));
    if (!control->writer && c->round.has_guess) SHMB_TRY_(shmb_read_guess_(c, &record));
  }
  return shmb_check_weighting_(c);
}

SHMB_API const char *shmb_setting(const shmb_round *round, const char *name) {
  size_t length = strlen(name);
  for (const char *line = round->request; *line; line += strcspn(line, "\n"), line += *line == '\n')
    if (!strncmp(line, name, length) && line[length] == ':') return line + length + 1 + strspn(line + length + 1, " ");
  return NULL;
}

SHMB_API shmb_status shmb_check_producer(shmb_consumer *c) {
  shmb_control_record record;
  for (int w = 0; w < c->writers_here; w++) {
    shmb_status status = shmb_enter_live_(c, &c->controls_[w], &record, 0.5);
    if (status == SHMB_TIMEOUT) continue; /* stopped, but alive */
    SHMB_TRY_(status);
    SHMB_TRY_(shmb_require_running_(c, &c->controls_[w], &record));
    shmb_leave_(&c->controls_[w]);
  }
  return SHMB_OK;
}

SHMB_API shmb_status shmb_reply(shmb_consumer *c, const shmb_model *model) {
  shmb_control_record record;
  if (!c->writers_here) return SHMB_OK; /* nobody on this node wants it */
  uint32_t writer = c->controls_->writer;
  shmb_name_ name = shmb_name_of_(c->run, writer, "result-%" PRIu64, c->round.ticket);
  SHMB_TRY_(shmb_check_cp_(c->error, model, c->order, c->shape));
  SHMB_TRY_(shmb_write_cp_(c->error, name, model));
  for (int w = c->writers_here; w--;) { /* writer 0 last */
    shmb_status status = shmb_enter_live_(c, &c->controls_[w], &record, INFINITY);
    if (!status) status = shmb_require_running_(c, &c->controls_[w], &record);
    if (status) return unlink(name.path), status; /* nobody else may be left to do it */
    record.state = SHMB_DONE, record.result_writer = writer;
    shmb_lock_(c->controls_[w].fd, F_UNLCK, SHMB_CLAIM_BYTE);
    SHMB_TRY_(shmb_commit_(c->error, &c->controls_[w], &record));
  }
  return SHMB_OK;
}

SHMB_API void shmb_fail(shmb_consumer *c, int proc, shmb_status status, const char *message) {
  shmb_control_record record;
  char ignored[sizeof c->error]; /* `message` is often c->error */
  for (int w = 0; w < c->writers_here && shmb_is_open_(&c->controls_[w]); w++) {
    if (!shmb_enter_(ignored, c->run, &c->controls_[w], &record, 0.5)) {
      if (record.state == SHMB_RUNNING && record.ticket == c->round.ticket) {
        record.state = SHMB_FAILED, record.failed_proc = proc;
        record.fault = status == SHMB_BAD_INPUT ? SHMB_BAD_INPUT : SHMB_FAILURE;
        memset(record.message, 0, sizeof record.message);
        memcpy(record.message, message, strnlen(message, sizeof record.message - 1));
      }
      shmb_commit_(ignored, &c->controls_[w], &record);
    }
    shmb_lock_(c->controls_[w].fd, F_UNLCK, SHMB_CLAIM_BYTE);
  }
}
