/* A table of named arrays: the segment that holds a model of any family. */

/* A mapped table, with what a family's reader needs to check it and to complain. */
typedef struct {
  char *error;
  shmb_name_ name;
  const shmb_mapping_ *mapping;
  shmb_model_header info;
} shmb_table_;

SHMB_API shmb_status shmb_refuse_table_(const shmb_table_ *table) {
  return shmb_say_(table->error, SHMB_BAD_INPUT, "%s: expected a model of a known family with at most 1,024 arrays",
                   table->name.path);
}

SHMB_API shmb_status shmb_map_table_(char *error, shmb_table_ *table, shmb_mapping_ *mapping, shmb_name_ name) {
  table->error = error, table->name = name, table->mapping = mapping;
  SHMB_TRY_(shmb_map_(error, mapping, name, SHMB_MODEL, &table->info, sizeof table->info));
  if (table->info.arrays > 1024 || sizeof table->info + table->info.arrays * sizeof(shmb_array_entry) > mapping->size)
    return shmb_refuse_table_(table);
  return SHMB_OK;
}

/* A copy, so that it cannot change once checked. */
SHMB_API shmb_array_entry shmb_entry_(const shmb_table_ *table, uint32_t a) {
  return ((const shmb_array_entry *)(const void *)(table->mapping->start + sizeof table->info))[a];
}

/* One without a type if the table has none of that name. */
SHMB_API shmb_array_entry shmb_entry_named_(const shmb_table_ *table, const char *name) {
  const shmb_array_entry none = {"", 0, 0, {0}, 0};
  for (uint32_t a = 0; a < table->info.arrays; a++) {
    const shmb_array_entry entry = shmb_entry_(table, a);
    if (!strncmp(entry.name, name, sizeof entry.name)) return entry;
  }
  return none;
}

/* The array, if it is `rows` rows of doubles inside the segment; or NULL. Its last dimension is a rank. */
SHMB_API const double *shmb_doubles_(const shmb_table_ *table, shmb_array_entry entry, uint32_t axes, uint64_t rows) {
  uint64_t rank = entry.shape[axes - 1];
  int good = entry.type == SHMB_F64 && entry.dimensions == axes && 1 <= rank && rank <= INT32_MAX &&
             shmb_fits_(table->mapping, entry.offset, rows, 8 * rank);
  return good ? (const double *)(const void *)(table->mapping->start + entry.offset) : NULL;
}

/* Returns 0 if the table has a report that is malformed. */
SHMB_API int shmb_take_report_(const shmb_table_ *table, shmb_model *model) {
  const shmb_array_entry entry = shmb_entry_named_(table, "report");
  if (!entry.name[0]) return 1;
  if (entry.type != SHMB_U8 || !shmb_fits_(table->mapping, entry.offset, entry.shape[0], 1)) return 0;
  model->report = table->mapping->start + entry.offset, model->report_size = entry.shape[0];
  return 1;
}

SHMB_API uint64_t shmb_array_size_(const shmb_array_entry *entry) {
  uint64_t size = entry->type == SHMB_U8 ? 1 : shmb_width_(entry->type);
  for (uint32_t k = 0; k < entry->dimensions; k++) size *= entry->shape[k];
  return size;
}

/* Sets the entries' offsets, and creates the segment with a copy of each source. */
SHMB_API shmb_status shmb_write_table_(char *error, shmb_name_ name, uint32_t family, uint32_t arrays,
                                       shmb_array_entry *entries, const void *const *sources) {
  shmb_model_header info = {shmb_header_(name, SHMB_MODEL, sizeof info + arrays * sizeof *entries), family, arrays};
  shmb_mapping_ mapping = {NULL, 0};
  for (uint32_t a = 0; a < arrays; a++) {
    entries[a].offset = shmb_align_(info.header.size);
    info.header.size = entries[a].offset + shmb_array_size_(&entries[a]);
  }
  SHMB_TRY_(shmb_create_(error, &mapping, name, info.header.size));
  memcpy(mapping.start, &info, sizeof info);
  memcpy(mapping.start + sizeof info, entries, arrays * sizeof *entries);
  for (uint32_t a = 0; a < arrays; a++)
    memcpy(mapping.start + entries[a].offset, sources[a], shmb_array_size_(&entries[a]));
  shmb_unmap_(&mapping);
  return SHMB_OK;
}
