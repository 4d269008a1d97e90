/* A writer's sets of parts: the one that is being filled, and those that a consumer may still hold. */

SHMB_API shmb_status shmb_set_buffers(shmb_producer *p, int count, int when_full) {
  if (p->first_generation_) return shmb_say_(p->error, SHMB_BAD_INPUT, "call shmb_set_buffers before shmb_begin_parts");
  if (count < (when_full ? 3 : 1) || count > SHMB_MAX_BUFFERS || (when_full != SHMB_WAIT && when_full != SHMB_SKIP))
    return shmb_say_(p->error, SHMB_BAD_INPUT, "expected 1 to 256 buffers with SHMB_WAIT, or 3 to 256 with SHMB_SKIP");
  free(p->sets_);
  if (!(p->sets_ = (shmb_set_ *)calloc((size_t)count, sizeof *p->sets_))) return shmb_out_of_memory_(p->error);
  p->buffers_ = count, p->skips_ = when_full == SHMB_SKIP;
  return SHMB_OK;
}

SHMB_API uint64_t shmb_generation_(const shmb_producer *p, int slot) { return p->first_generation_ + (uint64_t)slot; }

/* Appends a new part, whose `info` is complete but for its run, its writer and the rest of the common header. */
SHMB_API shmb_status shmb_create_part_(shmb_producer *p, int slot, const shmb_part_header *info, shmb_part **parts,
                                       int *count) {
  shmb_name_ name = shmb_name_of_(p->run, p->control_.writer, "part-%" PRIu64 "-%d", shmb_generation_(p, slot), *count);
  shmb_part part;
  memset(&part, 0, sizeof part);
  part.info = *info, part.info.header = shmb_header_(name, SHMB_PART, info->header.size);
  SHMB_TRY_(shmb_create_(p->error, &part.mapping_, name, info->header.size));
  memcpy(part.mapping_.start, &part.info, sizeof part.info);
  shmb_status status = shmb_append_(p->error, parts, count, part);
  if (status) unlink(name.path);
  else shmb_reset_cell_weights_(&(*parts)[*count - 1]);
  return status;
}

SHMB_API void shmb_remove_parts_(const shmb_producer *p, uint64_t generation, shmb_part **parts, int *count) {
  for (int n = 0; n < *count; n++)
    unlink(shmb_name_of_(p->run, p->control_.writer, "part-%" PRIu64 "-%d", generation, n).path);
  shmb_free_parts_(parts, count);
}

/* Makes another set, which no consumer holds, like the current one. */
SHMB_API shmb_status shmb_renew_(shmb_producer *p, int slot) {
  shmb_set_ *set = &p->sets_[slot];
  if (slot == p->slot_ || (set->generation == shmb_generation_(p, slot) && set->count == p->part_count)) return SHMB_OK;
  if (p->previous == set->parts) p->previous = NULL, p->previous_count = 0;
  shmb_remove_parts_(p, set->generation, &set->parts, &set->count);
  set->generation = shmb_generation_(p, slot);
  while (set->count < p->part_count)
    SHMB_TRY_(shmb_create_part_(p, slot, &p->parts[set->count].info, &set->parts, &set->count));
  return SHMB_OK;
}

/* To a set that was renewed, or with one buffer to the same. */
SHMB_API void shmb_rotate_(shmb_producer *p, int slot) {
  const shmb_set_ filled = {p->parts, p->part_count, shmb_generation_(p, p->slot_)}, none = {NULL, 0, 0};
  p->sets_[p->slot_] = filled, p->previous = filled.parts, p->previous_count = filled.count;
  p->parts = p->sets_[slot].parts, p->part_count = p->sets_[slot].count;
  p->sets_[slot] = none, p->slot_ = slot, p->is_adding_ = 0;
}

SHMB_API void shmb_free_sets_(shmb_producer *p) {
  for (int slot = 0; p->sets_ && slot < p->buffers_; slot++)
    shmb_free_parts_(&p->sets_[slot].parts, &p->sets_[slot].count);
  shmb_free_parts_(&p->parts, &p->part_count);
  free(p->sets_);
  p->sets_ = NULL, p->previous = NULL, p->previous_count = 0;
}
