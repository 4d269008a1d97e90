/* A writer of one part, described by an shmb_field; and the names of its modes. */

SHMB_API shmb_status shmb_name_modes(shmb_producer *p, const char *const *names) {
  shmb_array_entry entry = {"labels", SHMB_U8, 1, {0}, 0};
  shmb_name_ name = shmb_name_of_(p->run, 0, "labels-%" PRIu64, p->first_generation_);
  char *json = NULL;
  size_t size;
  if (!p->is_adding_ || shmb_queue_(p))
    return shmb_say_(p->error, SHMB_BAD_INPUT, "name the modes after shmb_begin_parts, and before a stream begins");
  for (uint32_t k = 0; k < p->layout_.order; k++) {
    if (!names[k]) return shmb_say_(p->error, SHMB_BAD_INPUT, "expected a name for every mode, or for none");
    for (uint32_t earlier = 0; earlier < k; earlier++)
      if (!strcmp(names[earlier], names[k])) return shmb_say_(p->error, SHMB_BAD_INPUT, "two modes have the same name");
  }
  if (p->control_.writer) return SHMB_OK;
  FILE *text = open_memstream(&json, &size);
  if (!text) return shmb_out_of_memory_(p->error);
  fprintf(text, "{\"base\": %" PRId64 ", \"modes\": [", p->layout_.base);
  for (uint32_t k = 0; k < p->layout_.order; k++) {
    fputs(k ? ", [\"" : "[\"", text);
    for (const unsigned char *c = (const unsigned char *)names[k]; *c; c++)
      fprintf(text, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    fputs("\", null]", text);
  }
  fputs("]}", text);
  shmb_status status = fclose(text) ? shmb_out_of_memory_(p->error) : SHMB_OK;
  const void *source = json;
  entry.shape[0] = size;
  unlink(name.path);
  if (!status) status = shmb_write_table_(p->error, name, SHMB_FAMILY_LABELS, 1, &entry, &source);
  p->stream_.labels = status ? 0 : p->first_generation_;
  free(json);
  return status;
}

/* On a handle that is open. If `is_whole`, the box is the whole tensor. */
SHMB_API shmb_status shmb_make_field_(shmb_producer *p, const shmb_field *field, int is_whole) {
  shmb_layout layout = field->layout;
  int has_ghosts = 0;
  if (!layout.index_type) layout.index_type = SHMB_I64;
  if (!layout.value_type) layout.value_type = SHMB_F64;
  if (!(layout.storage & ~SHMB_CELL_WEIGHTS)) layout.storage |= SHMB_DENSE_C;
  if (field->stream && (layout.storage & SHMB_CELL_WEIGHTS)) return shmb_refuse_weighted_steps_(p);
  SHMB_TRY_(shmb_set_buffers(p, field->buffers ? field->buffers : 1, field->when_full));
  SHMB_TRY_(shmb_begin_parts(p, field->order, field->shape, layout));
  const int64_t *starts = is_whole ? p->layout_.starts : field->starts,
                *stops = is_whole ? p->layout_.stops : field->stops;
  for (int k = 0; k < field->order; k++) has_ghosts |= field->ghosts[k];
  if (field->names[0]) SHMB_TRY_(shmb_name_modes(p, field->names));
  if (has_ghosts || shmb_is_dense(&p->layout_)) return shmb_add_padded_part(p, starts, stops, field->ghosts);
  return shmb_add_part(p, starts, stops, field->nnz);
}

SHMB_API shmb_status shmb_open(shmb_producer *p, const char *path, const shmb_field *field) {
  SHMB_TRY_(shmb_producer_open(p, NULL, 0));
  SHMB_TRY_(shmb_make_field_(p, field, 1));
  SHMB_TRY_(shmb_publish(p, path, 1, NULL));
  return field->stream ? shmb_begin_stream(p, field->stream) : SHMB_OK;
}
