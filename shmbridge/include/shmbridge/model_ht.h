/* Hierarchical Tucker models: the arrays `leaf_K` and `transfer_F_L`. */

SHMB_API double shmb_ht_value(const shmb_ht_model *model, const int64_t *cell) {
  size_t places[2 * SHMB_MAX_MODES] = {0};
  for (int n = 0; n < model->count; n++) places[n + 1] = places[n] + (size_t)model->nodes[n].rank;
  double *rows = model->count ? (double *)calloc(places[model->count], sizeof *rows) : NULL;
  if (!rows) return NAN;
  for (int n = 0; n < model->count; n++) {
    const shmb_ht_node *node = &model->nodes[n];
    const double *basis = node->basis;
    if (node->left < 0) {
      memcpy(rows + places[n], basis + cell[node->first] * node->rank, sizeof *rows * (size_t)node->rank);
      continue;
    }
    for (size_t a = places[node->left]; a < places[node->left + 1]; a++)
      for (size_t b = places[node->right]; b < places[node->right + 1]; b++)
        for (size_t r = places[n]; r < places[n + 1]; r++) rows[r] += rows[a] * rows[b] * *basis++;
  }
  double value = rows[places[model->count - 1]];
  free(rows);
  return value;
}

/* Appends the node over these modes to the model, after its children. Returns its place, or -1 if any is malformed. */
SHMB_API int shmb_read_node_(const shmb_table_ *table, shmb_ht_model *model, const int64_t *shape, int first,
                             int last) {
  shmb_ht_node node = {first, last, -1, -1, 0, NULL};
  uint64_t lengths[2] = {(uint64_t)shape[first], 1};
  char name[40];
  snprintf(name, sizeof name, "leaf_%d", first);
  if (first < last) {
    if ((node.left = shmb_read_node_(table, model, shape, first, (first + last) / 2)) < 0) return -1;
    if ((node.right = shmb_read_node_(table, model, shape, (first + last) / 2 + 1, last)) < 0) return -1;
    lengths[0] = (uint64_t)model->nodes[node.left].rank, lengths[1] = (uint64_t)model->nodes[node.right].rank;
    snprintf(name, sizeof name, "transfer_%d_%d", first, last);
  }
  const shmb_array_entry entry = shmb_entry_named_(table, name);
  const uint32_t axes = first < last ? 3 : 2;
  node.basis = shmb_doubles_(table, entry, axes, lengths[0] * lengths[1]), node.rank = (int64_t)entry.shape[axes - 1];
  if (!node.basis || entry.shape[0] != lengths[0] || (axes == 3 && entry.shape[1] != lengths[1])) return -1;
  model->nodes[model->count] = node;
  return model->count++;
}

SHMB_API shmb_status shmb_read_ht_(const shmb_table_ *table, const shmb_control_record *record, shmb_producer *p) {
  SHMB_TRY_(shmb_take_arrays_(table, &p->model)); /* for the report */
  int root = shmb_read_node_(table, &p->ht, record->shape, 0, (int)record->order - 1);
  if (root >= 0 && p->ht.nodes[root].rank == 1) return SHMB_OK;
  p->ht.count = 0;
  return shmb_say_(table->error, SHMB_BAD_INPUT, "%s: expected a basis of the right shape for each node",
                   table->name.path);
}
