/* CP models: the arrays `weights` and `factor_K`. */

SHMB_API shmb_status shmb_check_cp_(char *error, const shmb_model *model, int64_t order, const int64_t *shape) {
  int good = model->order == order && model->weights && 1 <= model->rank && model->rank <= INT32_MAX;
  for (int k = 0; good && k < order; k++) good = model->factors[k] && model->shape[k] == shape[k];
  if (!good)
    return shmb_say_(error, SHMB_BAD_INPUT, "expected a model with weights, and factors of the tensor's shape");
  for (int k = -1; k < order; k++)
    for (int64_t i = 0; i < (k < 0 ? 1 : shape[k]) * model->rank; i++)
      if (!isfinite((k < 0 ? model->weights : model->factors[k])[i]))
        return shmb_say_(error, SHMB_BAD_INPUT, "a model's weights and factors must be finite");
  return SHMB_OK;
}

SHMB_API shmb_status shmb_write_cp_(char *error, shmb_name_ name, const shmb_model *model) {
  const uint64_t rank = (uint64_t)model->rank;
  const shmb_array_entry weights = {"weights", SHMB_F64, 1, {rank}, 0};
  const shmb_array_entry report = {"report", SHMB_U8, 1, {model->report_size}, 0};
  shmb_array_entry entries[SHMB_MAX_MODES + 2];
  const void *sources[SHMB_MAX_MODES + 2];
  uint32_t a = 0;
  for (int k = 0; k < model->order; k++) {
    shmb_array_entry factor = {"", SHMB_F64, 2, {(uint64_t)model->shape[k], rank}, 0};
    snprintf(factor.name, sizeof factor.name, "factor_%d", k);
    entries[a] = factor, sources[a++] = model->factors[k];
  }
  entries[a] = weights, sources[a++] = model->weights;
  if (model->report) entries[a] = report, sources[a++] = model->report;
  return shmb_write_table_(error, name, SHMB_FAMILY_CP, a, entries, sources);
}

/* Returns 0 if the entry is the weights or a factor, and is malformed. */
SHMB_API int shmb_take_cp_array_(const shmb_table_ *table, shmb_array_entry entry, shmb_model *model) {
  char name[25] = {0}, digits[3], extra;
  memcpy(name, entry.name, 24);
  int mode = sscanf(name, "factor_%2[0-9]%c", digits, &extra) == 1 ? atoi(digits) : -1;
  if (mode < 0 && strcmp(name, "weights")) return 1;
  uint64_t rows = mode < 0 ? 1 : entry.shape[0], rank = entry.shape[mode >= 0];
  const double *values = shmb_doubles_(table, entry, mode < 0 ? 1 : 2, rows);
  if (!values || mode >= SHMB_MAX_MODES || (model->rank && (uint64_t)model->rank != rank)) return 0;
  model->rank = (int64_t)rank;
  if (mode < 0) model->weights = values;
  else model->factors[mode] = values, model->shape[mode] = (int64_t)rows, model->order++;
  return 1;
}

/* Points an empty `model` at whichever of its arrays the table has. */
SHMB_API shmb_status shmb_take_arrays_(const shmb_table_ *table, shmb_model *model) {
  int good = shmb_take_report_(table, model);
  for (uint32_t a = 0; good && a < table->info.arrays; a++)
    good = shmb_take_cp_array_(table, shmb_entry_(table, a), model);
  if (good) return SHMB_OK;
  return shmb_say_(table->error, SHMB_BAD_INPUT, "%s: an array has the wrong type, shape or place", table->name.path);
}

SHMB_API shmb_status shmb_read_cp_(const shmb_table_ *table, const shmb_control_record *record, shmb_model *model) {
  SHMB_TRY_(shmb_take_arrays_(table, model));
  return shmb_check_cp_(table->error, model, record->order, record->shape);
}
