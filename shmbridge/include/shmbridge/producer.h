/* A writer's life: its parts and its rounds. */

SHMB_API shmb_status shmb_producer_open(shmb_producer *p, const char *run, int writer) {
  unsigned char random[16];
  shmb_control_record record;
  memset(p, 0, sizeof *p);
  if (writer < 0 || writer >= SHMB_MAX_PARTS ||
      (run ? strlen(run) != 32 || strspn(run, "0123456789abcdef") != 32 : writer))
    return shmb_say_(p->error, SHMB_BAD_INPUT, "writers run from 0 to 65,535, and all but 0 need writer 0's run id");
  if (run) memcpy(p->run, run, 32);
  else if (getentropy(random, sizeof random)) return shmb_say_(p->error, SHMB_FAILURE, "cannot draw a run id");
  for (int i = 0; !run && i < 16; i++) snprintf(p->run + 2 * i, 3, "%02x", random[i]);
  SHMB_TRY_(shmb_set_buffers(p, 1, SHMB_WAIT));
  shmb_list_("", shmb_sweep_one_);

  shmb_name_ name = shmb_name_of_(p->run, p->control_.writer = (uint32_t)writer, "control");
  for (double began = shmb_now_();; shmb_drop_(&p->control_)) { /* a sweeper can take it before it is locked */
    int opened = shmb_hold_(&p->control_, shmb_open_own_(name.path, O_RDWR | O_CREAT | O_EXCL)), code = errno;
    if (opened && shmb_lock_(p->control_.fd, F_RDLCK, SHMB_USERS_BYTE) && shmb_is_at_(p->control_.fd, name.path) &&
        shmb_lock_(p->control_.fd, F_WRLCK, SHMB_OWNER_BYTE))
      break;
    if ((!opened && code != EEXIST) || !shmb_nap_(began, 10))
      return shmb_say_(p->error, SHMB_FAILURE, "cannot create %s: %s", name.path, strerror(code));
  }
  p->pid_ = getpid();
  memset(&record, 0, sizeof record);
  record.header = shmb_header_(name, SHMB_CONTROL, sizeof record);
  record.state = SHMB_WRITING, record.created = time(NULL);
  SHMB_TRY_(shmb_reserve_(p->error, p->control_.fd, sizeof record));
  return shmb_commit_(p->error, &p->control_, &record);
}

/* Returns to WRITING, and keeps the mutex. */
SHMB_API shmb_status shmb_take_back_(shmb_producer *p, shmb_control_record *record) {
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, record, INFINITY));
  const int would_be_lost = p->needs_wait_ && (record->state == SHMB_READY || record->state == SHMB_DONE);
  if (would_be_lost || (record->state == SHMB_RUNNING && shmb_is_held_(p->control_.fd, SHMB_CLAIM_BYTE))) {
    shmb_leave_(&p->control_);
    return shmb_say_(p->error, SHMB_BAD_INPUT, "a consumer is working on this round; wait for it first");
  }
  record->state = SHMB_WRITING;
  return SHMB_OK;
}

SHMB_API shmb_status shmb_refuse_weighted_steps_(shmb_producer *p) {
  return shmb_say_(p->error, SHMB_BAD_INPUT, "a stream takes no cell weights; ask for a model of each step instead");
}

SHMB_API shmb_status shmb_begin_parts(shmb_producer *p, int order, const int64_t *shape, shmb_layout layout) {
  shmb_control_record record;
  shmb_part_header *info = &p->layout_;
  SHMB_TRY_(shmb_check_shape_(p->error, order, shape, layout.base));
  if (shmb_queue_(p) && (layout.storage & SHMB_CELL_WEIGHTS)) return shmb_refuse_weighted_steps_(p);
  if (!shmb_queue_(p)) { /* a step has its own entry for all this */
    SHMB_TRY_(shmb_take_back_(p, &record));
    record.parts = 0, record.order = (uint32_t)order, record.base = layout.base;
    memcpy(record.shape, shape, sizeof *shape * (size_t)order);
    SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
    shmb_forget_reply_(p);
    shmb_remove_members_(p->run, p->control_.writer, "result-");
    shmb_remove_members_(p->run, p->control_.writer, "labels-");
    p->stream_.labels = 0;
  }
  SHMB_TRY_(shmb_check_pushed_(p));
  if (p->previous == p->parts) p->previous = NULL, p->previous_count = 0;
  shmb_remove_parts_(p, shmb_generation_(p, p->slot_), &p->parts, &p->part_count);
  p->first_generation_ += p->first_generation_ ? (uint64_t)p->buffers_ : 1, p->is_adding_ = 1;
  memset(info, 0, sizeof *info);
  for (int k = 0; k < order; k++) info->starts[k] = layout.base, info->stops[k] = layout.base + shape[k];
  info->index_type = (uint32_t)layout.index_type, info->value_type = (uint32_t)layout.value_type;
  info->storage = (uint32_t)layout.storage, info->order = (uint32_t)order, info->base = layout.base;
  if ((info->sorted = layout.sorted_by != NULL)) memcpy(info->sorted_by, layout.sorted_by, (size_t)order);
  return SHMB_OK;
}

/* `info` is the layout, with any ghosts. */
SHMB_API shmb_status shmb_add_as_(shmb_producer *p, shmb_part_header *info, const int64_t *starts, const int64_t *stops,
                                  int64_t nnz) {
  shmb_control_record whole;
  whole.order = info->order, whole.base = info->base, info->nnz = (uint64_t)nnz;
  for (uint32_t k = 0; k < info->order; k++)
    whole.shape[k] = info->stops[k] - info->base, info->starts[k] = starts[k], info->stops[k] = stops[k];
  const char *fault = !p->is_adding_ || !shmb_is_open_(&p->control_) ? "shmb_begin_parts first"
                      : p->part_count == SHMB_MAX_PARTS              ? "at most 65,536 parts"
                                                                     : shmb_part_fault_(info, &whole);
  int64_t lowest = info->index_type == SHMB_I32 ? INT32_MIN : info->index_type == SHMB_I64 ? INT64_MIN : 0;
  int64_t highest = info->index_type == SHMB_I32 ? INT32_MAX : info->index_type == SHMB_U32 ? UINT32_MAX : INT64_MAX;
  for (uint32_t k = 0; !fault && nnz && !shmb_is_dense(info) && k < info->order; k++)
    if (starts[k] < lowest || stops[k] - 1 > highest) fault = "an index type that can hold the box's indices";
  if (fault) return shmb_say_(p->error, SHMB_BAD_INPUT, "part %d: expected %s", p->part_count, fault);

  info->coords_offset = shmb_align_(sizeof *info);
  info->values_offset = shmb_align_(info->coords_offset + info->nnz * shmb_coords_width_(info));
  info->header.size = info->values_offset + shmb_numbers_size_(info);
  return shmb_create_part_(p, p->slot_, info, &p->parts, &p->part_count);
}

SHMB_API shmb_status shmb_add_part(shmb_producer *p, const int64_t *starts, const int64_t *stops, int64_t nnz) {
  shmb_part_header info = p->layout_;
  return shmb_add_as_(p, &info, starts, stops, nnz);
}

SHMB_API shmb_status shmb_add_padded_part(shmb_producer *p, const int64_t *starts, const int64_t *stops,
                                          const int *ghosts) {
  shmb_part_header info = p->layout_;
  const uint32_t padded = shmb_is_c_order_(&info) ? SHMB_PADDED_C : SHMB_PADDED_FORTRAN;
  double cells = 1;
  if (!shmb_is_dense(&info)) return shmb_say_(p->error, SHMB_BAD_INPUT, "expected a layout with dense storage");
  for (uint32_t k = 0; k < info.order; k++) {
    cells *= (double)stops[k] - (double)starts[k];
    if (ghosts[k] < 0 || ghosts[k] > UINT8_MAX) return shmb_say_(p->error, SHMB_BAD_INPUT, "ghosts are 0 to 255 cells");
    if ((info.ghosts[k] = (uint8_t)ghosts[k])) info.storage = padded | (info.storage & SHMB_CELL_WEIGHTS);
  }
  return shmb_add_as_(p, &info, starts, stops, 0 <= cells && cells < 1e18 ? (int64_t)cells : -1);
}

SHMB_API shmb_status shmb_add_dense_part(shmb_producer *p, const int64_t *starts, const int64_t *stops) {
  const int none[SHMB_MAX_MODES] = {0};
  return shmb_add_padded_part(p, starts, stops, none);
}

/* Raises READY. Every set is made now, so that a lack of space shows early, and no later push has to make one. */
SHMB_API shmb_status shmb_offer_(shmb_producer *p, const char *request, const shmb_model *guess) {
  shmb_control_record record;
  SHMB_TRY_(shmb_take_back_(p, &record));
  record.round++; /* even if the rest fails, so that the writers stay in step */
  SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
  for (int slot = 0; slot < p->buffers_; slot++) SHMB_TRY_(shmb_renew_(p, slot));
  if (!request) request = "";
  if (p->control_.writer) guess = NULL;
  else if (!p->metadata_.slot) return shmb_say_(p->error, SHMB_BAD_INPUT, "call shmb_publish before shmb_ask");
  if (strlen(request) >= sizeof record.request) return shmb_say_(p->error, SHMB_BAD_INPUT, "the request is too long");
  shmb_remove_members_(p->run, p->control_.writer, "guess-");
  if (guess) { /* before p->model goes, since that may be the guess */
    SHMB_TRY_(shmb_check_cp_(p->error, guess, record.order, record.shape));
    SHMB_TRY_(shmb_write_cp_(p->error, shmb_name_of_(p->run, 0, "guess-%" PRIu64, record.round), guess));
  }
  shmb_forget_reply_(p);
  shmb_remove_members_(p->run, p->control_.writer, "result-");
  SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
  record.state = SHMB_READY, record.has_guess = guess != NULL, record.has_labels = p->stream_.labels != 0;
  record.generation = shmb_generation_(p, p->slot_), record.parts = (uint32_t)p->part_count;
  record.buffers = (uint32_t)p->buffers_, p->is_adding_ = 0;
  memset(record.request, 0, sizeof record.request);
  memcpy(record.request, request, strlen(request));
  return shmb_commit_(p->error, &p->control_, &record);
}

SHMB_API shmb_status shmb_ask(shmb_producer *p, const char *request, const shmb_model *guess) {
  if (shmb_queue_(p)) return shmb_say_(p->error, SHMB_BAD_INPUT, "a stream has no rounds; shmb_wait gives its model");
  SHMB_TRY_(shmb_offer_(p, request, guess));
  shmb_rotate_(p, (p->slot_ + 1) % p->buffers_);
  p->needs_wait_ = p->buffers_ > 1 && !p->control_.writer;
  p->checksum_ = shmb_checksum_(p->previous, p->previous_count); /* while the consumer begins */
  return SHMB_OK;
}

SHMB_API shmb_status shmb_begin_stream(shmb_producer *p, const char *request) {
  shmb_control_record record;
  char lines[sizeof record.request + 1]; /* one more, so that a request that is cut is refused */
  if (shmb_queue_(p) || !p->first_generation_)
    return shmb_say_(p->error, SHMB_BAD_INPUT, "a stream begins once, and after shmb_begin_parts");
  if (shmb_has_cell_weights_(&p->layout_)) return shmb_refuse_weighted_steps_(p);
  if (p->layout_.order == SHMB_MAX_MODES)
    return shmb_say_(p->error, SHMB_BAD_INPUT, "a step has at most 31 modes, since its model has one more");
  SHMB_TRY_(shmb_peek_(p, &record));
  p->stream_.told = record.ticket; /* of earlier rounds */
  snprintf(lines, sizeof lines, "steps: pushed\n%s", request ? request : "");
  SHMB_TRY_(shmb_open_queue_(p));
  shmb_status status = shmb_offer_(p, lines, NULL);
  if (status) shmb_unmap_(&p->stream_.queue);
  return status;
}

SHMB_API int shmb_state(shmb_producer *p) {
  shmb_control_record record;
  if (shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY)) return SHMB_FAILED;
  int died = record.state == SHMB_RUNNING && !p->control_.writer && !shmb_is_held_(p->control_.fd, SHMB_CLAIM_BYTE);
  shmb_leave_(&p->control_);
  return died ? SHMB_FAILED : (int)record.state;
}

SHMB_API shmb_status shmb_wait(shmb_producer *p, double timeout) {
  shmb_control_record record;
  shmb_status status = SHMB_OK;
  if (shmb_queue_(p)) return shmb_wait_for_steps_(p, NULL, timeout);
  p->needs_wait_ = 0;
  const int has_changed = !p->model_mapping_.start && p->checksum_ != shmb_checksum_(p->previous, p->previous_count);
  for (double began = shmb_now_(); !status; shmb_nap_(began, INFINITY)) {
    SHMB_TRY_(shmb_enter_(p->error, p->run, &p->control_, &record, INFINITY));
    if (record.state == SHMB_DONE) {
      shmb_leave_(&p->control_);
      if (has_changed)
        return shmb_say_(p->error, SHMB_BAD_INPUT, "the parts changed after shmb_ask; leave them until shmb_wait");
      return shmb_read_reply_(p, &record);
    }
    if (record.state == SHMB_FAILED) status = shmb_say_failure_(p, &record);
    else if (record.state == SHMB_WRITING || p->control_.writer)
      status = shmb_say_(p->error, SHMB_BAD_INPUT, "call shmb_ask first, and wait on writer 0 before the others");
    else if (record.state == SHMB_RUNNING && !shmb_has_consumer_(p, &record)) status = shmb_say_failure_(p, &record);
    else if (record.state == SHMB_READY && !(shmb_now_() - began < timeout)) status = shmb_say_timeout_(p, timeout);
    if (status) {
      record.state = SHMB_WRITING;
      SHMB_TRY_(shmb_commit_(p->error, &p->control_, &record));
    }
    shmb_leave_(&p->control_);
  }
  return status;
}

SHMB_API shmb_status shmb_producer_close(shmb_producer *p) {
  const uint32_t closed = 1;
  shmb_status status = SHMB_OK;
  if (p->pid_ == getpid()) { /* a forked child owns nothing */
    shmb_name_ control = shmb_name_of_(p->run, p->control_.writer, "control");
    status = shmb_drain_(p);
    shmb_remove_metadata_(p);
    if (shmb_is_open_(&p->control_)) /* without the mutex, which a stopped consumer may hold */
      (void)!pwrite(p->control_.fd, &closed, sizeof closed, offsetof(shmb_control_record, closed));
    shmb_lock_(p->control_.fd, F_UNLCK, SHMB_OWNER_BYTE); /* first, so that a late consumer removes its own result */
    shmb_remove_members_(p->run, p->control_.writer, "");
    unlink(control.path);
  }
  shmb_drop_(&p->metadata_), shmb_drop_(&p->control_);
  shmb_unmap_(&p->model_mapping_), shmb_unmap_(&p->stream_.queue);
  shmb_free_sets_(p);
  free(p->path_), free(p->description_);
  p->path_ = p->description_ = NULL, p->pid_ = 0;
  return status;
}
