/* A writer's end of a stream. Each counter has one author, so a push takes no lock. */

/* How the writers of a run decide together: it gives each of them the first failure, and whether `*yes` for all. */
typedef struct shmb_team_ {
  shmb_status (*agree)(shmb_producer *p, const void *members, shmb_status status, int *yes);
  const void *members;
} shmb_team_;

SHMB_API shmb_status shmb_agree_(shmb_producer *p, const shmb_team_ *team, shmb_status status, int *yes) {
  return team ? team->agree(p, team->members, status, yes) : status;
}

SHMB_API shmb_queue_header *shmb_queue_(const shmb_producer *p) {
  return (shmb_queue_header *)(void *)p->stream_.queue.start;
}

SHMB_API shmb_step_entry *shmb_entry_of_(const shmb_producer *p, uint64_t push) {
  return (shmb_step_entry *)(void *)(shmb_queue_(p) + 1) + push % (uint64_t)p->buffers_;
}

SHMB_API uint64_t shmb_load_(const uint64_t *counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }
SHMB_API void shmb_store_(uint64_t *counter, uint64_t value) { __atomic_store_n(counter, value, __ATOMIC_RELEASE); }

SHMB_API shmb_status shmb_open_queue_(shmb_producer *p) {
  shmb_name_ name = shmb_name_of_(p->run, p->control_.writer, "steps");
  const uint64_t size = sizeof(shmb_queue_header) + (uint64_t)p->buffers_ * sizeof(shmb_step_entry);
  unlink(name.path); /* of a stream that could not begin */
  SHMB_TRY_(shmb_create_(p->error, &p->stream_.queue, name, size));
  shmb_queue_(p)->header = shmb_header_(name, SHMB_STEPS, size), shmb_queue_(p)->entries = (uint64_t)p->buffers_;
  return SHMB_OK;
}

/* Takes back what the consumer is done with, and notes what it refused. */
SHMB_API void shmb_collect_(shmb_producer *p) {
  shmb_stream_ *stream = &p->stream_;
  for (uint64_t taken = shmb_load_(&shmb_queue_(p)->taken); stream->returned < taken && taken <= stream->pushed;) {
    const char *refusal = shmb_entry_of_(p, stream->returned++)->refusal;
    if (*refusal && !stream->refused++) memcpy(stream->refusal, refusal, sizeof stream->refusal);
  }
}

/* Each refusal is told once. */
SHMB_API shmb_status shmb_say_refusals_(shmb_producer *p) {
  shmb_collect_(p);
  const uint64_t count = p->stream_.refused;
  p->stream_.refused = 0;
  if (count < 2) return count ? shmb_say_(p->error, SHMB_BAD_INPUT, "%.1024s", p->stream_.refusal) : SHMB_OK;
  return shmb_say_(p->error, SHMB_BAD_INPUT, "%.1024s; so were %" PRIu64 " more", p->stream_.refusal, count - 1);
}

SHMB_API shmb_status shmb_check_pushed_(shmb_producer *p) {
  if (!p->stream_.is_handed) return SHMB_OK;
  return shmb_say_(p->error, SHMB_BAD_INPUT, "the last push failed; push that step again first");
}

/* The first set that is neither held nor being filled. A set in `sets_` keeps the generation that it was pushed with.
 */
SHMB_API int shmb_free_slot_(const shmb_producer *p) {
  for (int slot = 0; slot < p->buffers_; slot++) {
    int is_free = slot != p->slot_;
    for (uint64_t push = p->stream_.returned; is_free && push < p->stream_.pushed; push++)
      is_free = shmb_entry_of_(p, push)->generation != p->sets_[slot].generation;
    if (is_free) return slot;
  }
  return p->slot_;
}

/* Sets `*has_room` if the step can be handed over now, and makes the set that comes after it. */
SHMB_API shmb_status shmb_make_room_(shmb_producer *p, const char *label, int *has_room) {
  *has_room = 0;
  if (!shmb_queue_(p)) return shmb_say_(p->error, SHMB_BAD_INPUT, "no stream has begun; see shmb_begin_stream");
  shmb_collect_(p);
  if (label && strlen(label) > 1024) return shmb_say_(p->error, SHMB_BAD_INPUT, "a label has at most 1,024 bytes");
  const int held = (int)(p->stream_.pushed - p->stream_.returned);
  *has_room = p->buffers_ == 1 ? !held : p->buffers_ - held - 1 > p->skips_; /* to skip takes a set for the next step */
  return shmb_renew_(p, shmb_free_slot_(p));
}

SHMB_API void shmb_count_step_(shmb_producer *p, const char *label, int is_handed) {
  shmb_step_entry *entry = shmb_entry_of_(p, p->stream_.pushed);
  if (is_handed) {
    memset(entry, 0, sizeof *entry);
    entry->step = p->steps, entry->generation = shmb_generation_(p, p->slot_), entry->labels = p->stream_.labels;
    entry->parts = (uint32_t)p->part_count, entry->order = p->layout_.order, entry->base = p->layout_.base;
    for (uint32_t k = 0; k < entry->order; k++) entry->shape[k] = p->layout_.stops[k] - entry->base;
    if (label) strcpy(entry->label, label);
    shmb_store_(&shmb_queue_(p)->pushed, ++p->stream_.pushed);
  }
  p->skipped += !is_handed;
  shmb_store_(&shmb_queue_(p)->steps, ++p->steps);
}

/* Only writer 0 has the claim lock, so the others go by the lease. */
SHMB_API int shmb_has_consumer_(const shmb_producer *p, const shmb_control_record *record) {
  const int byte = p->control_.writer ? SHMB_USERS_BYTE : SHMB_CLAIM_BYTE;
  return record->state == SHMB_RUNNING && shmb_is_held_(p->control_.fd, byte);
}

SHMB_API shmb_status shmb_say_failure_(shmb_producer *p, const shmb_control_record *record) {
  if (record->state != SHMB_FAILED)
    return shmb_say_(p->error, SHMB_FAILURE, "the consumer failed: it was killed, or exited, before it replied");
  return shmb_say_(p->error, record->fault == SHMB_BAD_INPUT ? SHMB_BAD_INPUT : SHMB_FAILURE,
                   "consumer proc %" PRId32 " failed: %.1024s", record->failed_proc, record->message);
}

SHMB_API shmb_status shmb_say_timeout_(shmb_producer *p, double timeout) {
  const char *path = p->path_ ? p->path_ : "the metadata file";
  return shmb_say_(p->error, SHMB_TIMEOUT, "no consumer attached to %s within %g s", path, timeout);
}

/* Why a wait that `began` then should end. The stream stays on offer, so each consumer's failure is told only once. */
SHMB_API shmb_status shmb_stream_fault_(shmb_producer *p, double began, double timeout) {
  shmb_control_record record;
  shmb_status status = shmb_enter_(p->error, p->run, &p->control_, &record, 0.5);
  if (status) return status == SHMB_TIMEOUT ? SHMB_OK : status; /* stopped, but alive */
  const int has_consumer = shmb_has_consumer_(p, &record);
  shmb_leave_(&p->control_);
  if (has_consumer) return SHMB_OK;
  if (record.ticket > p->stream_.told) return p->stream_.told = record.ticket, shmb_say_failure_(p, &record);
  return shmb_now_() - began < timeout ? SHMB_OK : (p->stream_.patience = 0, shmb_say_timeout_(p, timeout));
}

/* One look, for a wait on all writers. When one of them has told of a failure, all have. */
SHMB_API shmb_status shmb_keep_waiting_(shmb_producer *p, const shmb_team_ *team, double began, double timeout) {
  shmb_control_record record;
  int unused = 1;
  const shmb_status status = shmb_agree_(p, team, shmb_stream_fault_(p, began, timeout), &unused);
  if (status == SHMB_TIMEOUT) p->stream_.patience = 0;
  else if (status && !shmb_peek_(p, &record)) p->stream_.told = record.ticket;
  if (!status) shmb_nap_(began, INFINITY);
  return status;
}

SHMB_API shmb_status shmb_push_as_(shmb_producer *p, const shmb_team_ *team, const char *label, double timeout) {
  int has_room;
  p->stream_.patience = p->skips_ ? 0 : timeout;
  for (const double began = shmb_now_();;) {
    shmb_status status = shmb_make_room_(p, label, &has_room);
    if (!status && !p->stream_.is_handed) status = shmb_say_refusals_(p); /* before this step goes, so it can again */
    SHMB_TRY_(shmb_agree_(p, team, status, &has_room));
    if ((has_room || p->skips_) && !p->stream_.is_handed) {
      shmb_count_step_(p, label, has_room);
      if (!(p->stream_.is_handed = p->buffers_ == 1)) break;
    } else if (has_room) { /* the only buffer is back */
      p->stream_.is_handed = 0;
      break;
    }
    SHMB_TRY_(shmb_keep_waiting_(p, team, began, timeout));
  }
  shmb_rotate_(p, shmb_free_slot_(p));
  return SHMB_OK;
}

SHMB_API shmb_status shmb_push(shmb_producer *p, const char *label, double timeout) {
  return shmb_push_as_(p, NULL, label, timeout);
}

SHMB_API shmb_status shmb_latest(shmb_producer *p) {
  const shmb_queue_header *queue = shmb_queue_(p);
  shmb_status status = SHMB_OK;
  /* The consumer removes a model when it has named the next, so a failure counts only for the newest. */
  for (uint64_t serial; queue && (serial = shmb_load_(&queue->model)) != p->stream_.serial;) {
    shmb_name_ name = shmb_name_of_(p->run, (uint32_t)queue->model_writer, "latest-%" PRIu64, serial);
    shmb_table_ table;
    shmb_forget_reply_(p);
    p->stream_.serial = serial;
    status = shmb_map_table_(p->error, &table, &p->model_mapping_, name);
    if (!status) status = shmb_take_arrays_(&table, &p->model);
    if (!status && p->model.order > SHMB_MAX_MODES) status = shmb_refuse_table_(&table);
    if (!status) status = shmb_check_cp_(p->error, &p->model, p->model.order, p->model.shape);
    if (status) shmb_forget_reply_(p);
  }
  return status;
}

SHMB_API shmb_status shmb_wait_for_steps_(shmb_producer *p, const shmb_team_ *team, double timeout) {
  SHMB_TRY_(shmb_check_pushed_(p));
  shmb_store_(&shmb_queue_(p)->wanted, p->steps);
  for (const double began = shmb_now_();;) {
    int is_over = shmb_load_(&shmb_queue_(p)->modelled) >= p->steps;
    SHMB_TRY_(shmb_agree_(p, team, SHMB_OK, &is_over));
    if (is_over) break;
    SHMB_TRY_(shmb_keep_waiting_(p, team, began, timeout));
  }
  int has_model = 0;
  shmb_status status = shmb_latest(p);
  if (!status) status = shmb_say_refusals_(p);
  if (!status && !(has_model = p->model.rank > 0))
    status = shmb_say_(p->error, SHMB_BAD_INPUT, "no step of the stream was taken, so there is no model");
  return shmb_agree_(p, team, status, &has_model);
}

/* Before the parts are removed, lets a consumer take the steps that it was handed. Fails if steps are lost. */
SHMB_API shmb_status shmb_drain_(shmb_producer *p) {
  shmb_control_record record;
  const shmb_queue_header *queue = shmb_queue_(p);
  if (!queue) return SHMB_OK;
  for (double began = shmb_now_(); shmb_load_(&queue->modelled) < p->steps; shmb_nap_(began, INFINITY)) {
    const int is_taken = shmb_load_(&queue->taken) >= p->stream_.pushed;
    const shmb_status status = shmb_enter_(p->error, p->run, &p->control_, &record, 0.5);
    if (status && status != SHMB_TIMEOUT) return status;
    if (!status) shmb_leave_(&p->control_);
    const int has_consumer = status || shmb_has_consumer_(p, &record); /* one that holds the mutex is alive */
    if (has_consumer && is_taken) break;
    if (has_consumer || (record.state == SHMB_READY && shmb_now_() - began < p->stream_.patience)) continue;
    if (p->skips_) break;
    return shmb_say_(p->error, SHMB_FAILURE,
                     "the stream ends with no consumer, and no model has its last %" PRIu64 " step(s)",
                     p->steps - shmb_load_(&queue->modelled));
  }
  return shmb_say_refusals_(p);
}
