/* Tucker models: the arrays `core` and `factor_K`. */

/* Of the core's slice that has these `cells`, over the modes from `mode` on. */
SHMB_API double shmb_slice_value_(const shmb_tucker_model *model, const int64_t *cell, int mode, const double *slice,
                                  int64_t cells) {
  const int64_t rank = model->ranks[mode], step = cells / rank;
  const double *row = model->factors[mode] + cell[mode] * rank;
  double sum = 0;
  for (int64_t r = 0; r < rank; r++)
    sum += row[r] *
           (mode + 1 < model->order ? shmb_slice_value_(model, cell, mode + 1, slice + r * step, step) : slice[r]);
  return sum;
}

SHMB_API int64_t shmb_core_cells_(const shmb_tucker_model *model) {
  int64_t cells = model->order > 0;
  for (int k = 0; k < model->order; k++) cells *= model->ranks[k];
  return cells;
}

SHMB_API double shmb_tucker_value(const shmb_tucker_model *model, const int64_t *cell) {
  return model->order ? shmb_slice_value_(model, cell, 0, model->core, shmb_core_cells_(model)) : NAN;
}

SHMB_API shmb_status shmb_read_tucker_(const shmb_table_ *table, const shmb_control_record *record, shmb_producer *p) {
  shmb_tucker_model *model = &p->tucker;
  const int last = (int)record->order - 1;
  uint64_t rows = 1; /* of the core, each as long as the last rank */
  int good = shmb_take_report_(table, &p->model);
  for (int k = 0; good && k <= last; k++) {
    char name[24];
    snprintf(name, sizeof name, "factor_%d", k);
    const shmb_array_entry factor = shmb_entry_named_(table, name);
    model->factors[k] = shmb_doubles_(table, factor, 2, (uint64_t)record->shape[k]);
    model->shape[k] = record->shape[k], model->ranks[k] = (int64_t)factor.shape[1];
    good = model->factors[k] && factor.shape[0] == (uint64_t)record->shape[k] &&
           factor.shape[1] <= table->mapping->size / rows;
    rows *= k < last ? factor.shape[1] : 1;
  }
  const shmb_array_entry core = shmb_entry_named_(table, "core");
  const uint32_t axes = last < 2 ? (uint32_t)last + 1 : 3;
  if (good && (model->core = shmb_doubles_(table, core, axes, rows)) &&
      core.shape[axes - 1] == (uint64_t)model->ranks[last] &&
      shmb_array_size_(&core) == 8 * rows * core.shape[axes - 1]) {
    model->order = last + 1;
    return SHMB_OK;
  }
  return shmb_say_(table->error, SHMB_BAD_INPUT, "%s: expected a core, and a factor of the right shape for each mode",
                   table->name.path);
}
