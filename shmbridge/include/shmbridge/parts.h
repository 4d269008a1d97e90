/* The entries of a part, the checks of its header and contents, and a handle's list of parts. */

/* The storage without its flag for cell weights. */
SHMB_API uint32_t shmb_storage_(const shmb_part_header *info) { return info->storage & ~(uint32_t)SHMB_CELL_WEIGHTS; }

SHMB_API int shmb_has_cell_weights_(const shmb_part_header *info) { return (info->storage & SHMB_CELL_WEIGHTS) != 0; }

SHMB_API int shmb_is_dense(const shmb_part_header *info) { return shmb_storage_(info) >= SHMB_DENSE_C; }

SHMB_API int shmb_ghosts_(const shmb_part_header *info, int mode) {
  return shmb_storage_(info) >= SHMB_PADDED_C ? info->ghosts[mode] : 0;
}

SHMB_API int shmb_is_c_order_(const shmb_part_header *info) {
  return shmb_storage_(info) == SHMB_DENSE_C || shmb_storage_(info) == SHMB_PADDED_C;
}

/* The stride of `mode` among the entries, or if `padded` in memory. */
SHMB_API int64_t shmb_step_(const shmb_part_header *info, int mode, int padded) {
  int64_t stride = 1;
  for (int k = 0; k < (int)info->order; k++)
    if (shmb_is_c_order_(info) ? k > mode : k < mode)
      stride *= info->stops[k] - info->starts[k] + 2 * padded * shmb_ghosts_(info, k);
  return stride;
}

/* How many values a part holds, ghosts included. A double cannot overflow, and is exact within the limit. */
SHMB_API double shmb_stored_(const shmb_part_header *info) {
  double cells = 1;
  for (int k = 0; k < (int)info->order; k++)
    cells *= (double)info->stops[k] - (double)info->starts[k] + 2 * shmb_ghosts_(info, k);
  return shmb_storage_(info) >= SHMB_PADDED_C ? cells : (double)info->nnz;
}

/* The bytes from each value to its cell weight. */
SHMB_API uint64_t shmb_weights_shift_(const shmb_part_header *info) {
  return shmb_align_((uint64_t)shmb_stored_(info) * shmb_width_(info->value_type));
}

/* The bytes from the first value to the end of any cell weights, or else of the values. */
SHMB_API uint64_t shmb_numbers_size_(const shmb_part_header *info) {
  const uint64_t one_array = (uint64_t)shmb_stored_(info) * shmb_width_(info->value_type);
  return shmb_has_cell_weights_(info) ? shmb_weights_shift_(info) + one_array : one_array;
}

/* The cell weight that belongs to the first of `padded`, or NULL. */
SHMB_API void *shmb_padded_weights_(const shmb_part *part) {
  return shmb_has_cell_weights_(&part->info) ? (char *)part->padded + shmb_weights_shift_(&part->info) : NULL;
}

SHMB_API int64_t shmb_stride(const shmb_part *part, int mode) { return shmb_step_(&part->info, mode, 1); }

SHMB_API int64_t shmb_offset(const shmb_part *part, int64_t n) {
  int64_t offset = 0;
  if (shmb_storage_(&part->info) < SHMB_PADDED_C) return n;
  for (int k = 0; k < (int)part->info.order; k++)
    offset += (shmb_index(part, k, n) - part->info.starts[k]) * shmb_stride(part, k);
  return offset;
}

SHMB_API int64_t shmb_index(const shmb_part *part, int mode, int64_t n) {
  const shmb_part_header *info = &part->info;
  if (shmb_is_dense(info))
    return info->starts[mode] + n / shmb_step_(info, mode, 0) % (info->stops[mode] - info->starts[mode]);
  int64_t at = mode * part->mode_stride + n * part->entry_stride;
  if (part->info.index_type == SHMB_I32) return ((const int32_t *)part->coords)[at];
  if (part->info.index_type == SHMB_U32) return ((const uint32_t *)part->coords)[at];
  return ((const int64_t *)part->coords)[at];
}

/* In these two, `array` is the part's values or its cell weights. */
SHMB_API double shmb_number_(const shmb_part *part, const void *array, int64_t at) {
  return part->info.value_type == SHMB_F32 ? ((const float *)array)[at] : ((const double *)array)[at];
}

SHMB_API void shmb_set_number_(const shmb_part *part, void *array, int64_t at, double number) {
  if (part->info.value_type == SHMB_F32) ((float *)array)[at] = (float)number;
  else ((double *)array)[at] = number;
}

SHMB_API double shmb_value(const shmb_part *part, int64_t n) {
  return shmb_number_(part, part->values, shmb_offset(part, n));
}

SHMB_API double shmb_cell_weight(const shmb_part *part, int64_t n) {
  return part->cell_weights ? shmb_number_(part, part->cell_weights, shmb_offset(part, n)) : 1;
}

SHMB_API int shmb_set_cell_weight(const shmb_part *part, int64_t n, double weight) {
  const int is_beyond_floats = (0 < weight && weight < FLT_MIN) || weight > FLT_MAX;
  if (!part->cell_weights || (part->info.value_type == SHMB_F32 && is_beyond_floats)) return 0;
  shmb_set_number_(part, part->cell_weights, shmb_offset(part, n), weight);
  return 1;
}

/* Sets any cell weights to 1, so that one that the producer forgets counts once. */
SHMB_API void shmb_reset_cell_weights_(const shmb_part *part) {
  void *weights = shmb_padded_weights_(part);
  const int64_t count = weights ? (int64_t)shmb_stored_(&part->info) : 0;
  for (int64_t at = 0; at < count; at++) shmb_set_number_(part, weights, at, 1);
}

SHMB_API void shmb_set_entry(const shmb_part *part, int64_t n, const int64_t *coordinate, double value) {
  for (int64_t k = 0, at = n * part->entry_stride; part->coords && k < part->info.order; k++, at += part->mode_stride) {
    if (part->info.index_type <= SHMB_U32) ((uint32_t *)part->coords)[at] = (uint32_t)coordinate[k];
    else ((int64_t *)part->coords)[at] = coordinate[k];
  }
  shmb_set_number_(part, part->values, shmb_offset(part, n), value);
}

SHMB_API int shmb_compare_(const shmb_part *part, int64_t n, const int64_t *coordinate) {
  for (int k = 0; k < (int)part->info.order; k++) {
    int mode = part->info.sorted ? part->info.sorted_by[k] : k;
    int64_t index = shmb_index(part, mode, n);
    if (index != coordinate[mode]) return index < coordinate[mode] ? -1 : 1;
  }
  return 0;
}

SHMB_API int64_t shmb_find(const shmb_part *part, const int64_t *coordinate) {
  if (shmb_is_dense(&part->info)) {
    int64_t n = part->nnz ? 0 : -1;
    for (int k = 0; n >= 0 && k < (int)part->info.order; k++) {
      if (coordinate[k] < part->info.starts[k] || coordinate[k] >= part->info.stops[k]) return -1;
      n += (coordinate[k] - part->info.starts[k]) * shmb_step_(&part->info, k, 0);
    }
    return n;
  }
  for (int64_t low = 0, high = part->nnz; low < high;) {
    int64_t n = part->info.sorted ? low + (high - low) / 2 : low;
    int order = shmb_compare_(part, n, coordinate);
    if (!order) return n;
    if (order < 0 || !part->info.sorted) low = n + 1;
    else high = n;
  }
  return -1;
}

SHMB_API shmb_status shmb_check_shape_(char *error, int64_t order, const int64_t *shape, int64_t base) {
  int good = 1 <= order && order <= SHMB_MAX_MODES && -SHMB_MAX_INDEX < base && base < SHMB_MAX_INDEX;
  for (int k = 0; good && k < order; k++) good = 1 <= shape[k] && shape[k] <= SHMB_MAX_INDEX;
  return good ? SHMB_OK
              : shmb_say_(error, SHMB_BAD_INPUT, "expected 1 to 32 modes, with lengths and a base up to 2^62");
}

/* What is wrong with a part's header, or NULL. The record's shape has been checked. */
SHMB_API const char *shmb_part_fault_(const shmb_part_header *info, const shmb_control_record *record) {
  uint64_t seen = 0;
  double cells = 1;
  if (info->order != record->order || info->base != record->base) return "the order and base of the whole tensor";
  if (shmb_storage_(info) < SHMB_MODES_BY_NNZ || shmb_storage_(info) > SHMB_PADDED_FORTRAN)
    return "a storage from 1 to 6, or with cell weights from 17 to 22";
  if (!shmb_is_dense(info) && (info->index_type < SHMB_I32 || info->index_type > SHMB_U64))
    return "an index type from 1 to 4";
  if (info->value_type != SHMB_F32 && info->value_type != SHMB_F64) return "value type 5 or 6";
  for (uint32_t k = 0; k < info->order; k++) {
    if (info->starts[k] < info->base || info->stops[k] < info->starts[k] ||
        info->stops[k] > info->base + record->shape[k])
      return "a box inside the tensor";
    cells *= (double)(info->stops[k] - info->starts[k]);
    if (info->sorted_by[k] < info->order) seen |= UINT64_C(1) << info->sorted_by[k];
  }
  if (shmb_is_dense(info))
    return (double)info->nnz == cells && shmb_stored_(info) < 0x1p48 ? NULL
                                                                     : "a value for each cell, and under 2^48 cells";
  if (info->sorted && seen != (UINT64_C(1) << info->order) - 1) return "each mode once in the sort order";
  return info->nnz >> 48 || (info->nnz && !((double)info->nnz <= cells)) ? "no more nonzeros than cells" : NULL;
}

/* The bytes of one entry's indices. */
SHMB_API uint64_t shmb_coords_width_(const shmb_part_header *info) {
  return shmb_is_dense(info) ? 0 : info->order * shmb_width_(info->index_type);
}

SHMB_API int shmb_overlap_(const shmb_part_header *a, const shmb_part_header *b) {
  for (uint32_t k = 0; k < a->order; k++)
    if ((a->starts[k] > b->starts[k] ? a : b)->starts[k] >= (a->stops[k] < b->stops[k] ? a : b)->stops[k]) return 0;
  return 1;
}

/* Takes over the mapping in `part`, whose header has been checked. */
SHMB_API shmb_status shmb_append_(char *error, shmb_part **parts, int *count, shmb_part part) {
  int interleaved = shmb_storage_(&part.info) == SHMB_NNZ_BY_MODES, other = 0;
  while (other < *count && !shmb_overlap_(&(*parts)[other].info, &part.info)) other++;
  shmb_part *grown = other < *count ? NULL : (shmb_part *)realloc(*parts, sizeof part * (size_t)(*count + 1));
  if (!grown) {
    shmb_unmap_(&part.mapping_);
    return other < *count ? shmb_say_(error, SHMB_BAD_INPUT, "boxes %d and %d overlap", other, *count)
                          : shmb_out_of_memory_(error);
  }
  part.nnz = (int64_t)part.info.nnz;
  part.coords = shmb_is_dense(&part.info) ? NULL : part.mapping_.start + part.info.coords_offset;
  char *first = (char *)(part.padded = part.mapping_.start + part.info.values_offset);
  for (int k = 0; part.nnz && shmb_storage_(&part.info) >= SHMB_PADDED_C && k < (int)part.info.order; k++)
    first += (uint64_t)(part.info.ghosts[k] * shmb_stride(&part, k)) * shmb_width_(part.info.value_type);
  part.values = first;
  part.cell_weights = shmb_has_cell_weights_(&part.info) ? first + shmb_weights_shift_(&part.info) : NULL;
  part.mode_stride = interleaved ? 1 : part.nnz, part.entry_stride = interleaved ? part.info.order : 1;
  (*parts = grown)[(*count)++] = part;
  return SHMB_OK;
}

SHMB_API void shmb_free_parts_(shmb_part **parts, int *count) {
  while (*count) shmb_unmap_(&(*parts)[--*count].mapping_);
  free(*parts);
  *parts = NULL;
}

SHMB_API uint64_t shmb_mix_(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
  return hash ^ hash >> 32;
}

/* It has four chains, so that their multiplications overlap. */
SHMB_API void shmb_add_to_sums_(uint64_t sums[4], const char *bytes, size_t size) {
  for (size_t at = 0; at < size; at += 32) {
    uint64_t words[4] = {0, 0, 0, 0};
    if (size - at >= sizeof words) memcpy(words, bytes + at, sizeof words);
    else memcpy(words, bytes + at, size - at);
    for (int k = 0; k < 4; k++) sums[k] = shmb_mix_(sums[k], words[k]);
  }
}

/* Adds the cells inside the ghosts. `array` is the part's values or its cell weights. */
SHMB_API void shmb_add_interior_(uint64_t sums[4], const shmb_part *part, const void *array) {
  const int fastest = shmb_is_c_order_(&part->info) ? (int)part->info.order - 1 : 0;
  const int64_t row = part->info.stops[fastest] - part->info.starts[fastest];
  const int64_t width = (int64_t)shmb_width_(part->info.value_type);
  for (int64_t n = 0; n < part->nnz; n += row)
    shmb_add_to_sums_(sums, (const char *)array + shmb_offset(part, n) * width, (size_t)(row * width));
}

/* Notices writes to a writer's parts, but not to their ghosts. */
SHMB_API uint64_t shmb_checksum_(const shmb_part *parts, int count) {
  uint64_t sums[4] = {0, 0, 0, 0};
  for (int number = 0; number < count; number++) {
    const shmb_part *part = &parts[number];
    if (shmb_storage_(&part->info) < SHMB_PADDED_C) {
      shmb_add_to_sums_(sums, part->mapping_.start, part->mapping_.size);
    } else {
      shmb_add_interior_(sums, part, part->values);
      if (part->cell_weights) shmb_add_interior_(sums, part, part->cell_weights);
    }
  }
  return sums[0] + 3 * sums[1] + 5 * sums[2] + 7 * sums[3];
}

/* Enters entry n in an open-addressed table of 1 + positions. Returns 0 if its coordinate is there already. */
SHMB_API int shmb_is_new_(int64_t *table, uint64_t slots, const shmb_part *part, int64_t n, const int64_t *coordinate) {
  uint64_t hash = 0;
  for (uint32_t k = 0; k < part->info.order; k++) hash = shmb_mix_(hash, (uint64_t)coordinate[k]);
  for (hash %= slots; table[hash]; hash = (hash + 1) % slots)
    if (!shmb_compare_(part, table[hash] - 1, coordinate)) return 0;
  table[hash] = n + 1;
  return 1;
}

/* What is wrong with entry n's value or its cell weight, or NULL. */
SHMB_API const char *shmb_number_fault_(const shmb_part *part, int64_t n) {
  const double weight = shmb_cell_weight(part, n);
  /* The limit is rounded as the weights were. */
  const double most = part->info.value_type == SHMB_F32 ? (float)SHMB_MAX_CELL_WEIGHT : SHMB_MAX_CELL_WEIGHT;
  if (!(0 <= weight && weight <= most)) return "has a cell weight that is not a number from 0 to 1e30";
  return isfinite(shmb_value(part, n)) ? NULL : "is not finite";
}

SHMB_API shmb_status shmb_check_part(shmb_consumer *c, const shmb_part *part) {
  const shmb_part_header *info = &part->info;
  uint64_t slots = info->nnz + info->nnz / 2 + 1;
  int is_dense = shmb_is_dense(info), needs_table = !info->sorted && !is_dense;
  int64_t coordinate[SHMB_MAX_MODES] = {0}, *table = needs_table ? (int64_t *)calloc(slots, sizeof *table) : NULL;
  const char *fault = NULL;
  if (needs_table && !table) return shmb_out_of_memory_(c->error);
  for (int64_t n = 0; n < part->nnz && !fault; n++) {
    const char *number_fault = shmb_number_fault_(part, n);
    if (is_dense && !number_fault) continue;
    for (int k = 0; k < (int)info->order; k++) {
      coordinate[k] = shmb_index(part, k, n);
      if (coordinate[k] < info->starts[k] || coordinate[k] >= info->stops[k]) fault = "is outside its box";
    }
    int order = table ? -shmb_is_new_(table, slots, part, n, coordinate)
                : n   ? shmb_compare_(part, n - 1, coordinate)
                      : -1;
    if (order >= 0) fault = order ? "breaks the order that its part promises" : "is there twice";
    if (number_fault) fault = number_fault;
  }
  free(table);
  if (!fault) return SHMB_OK;
  int used = 0;
  for (uint32_t k = 0; k < info->order; k++)
    used += snprintf(c->error + used, 40, "%s%" PRId64, k ? ", " : "the entry at (", coordinate[k]);
  snprintf(c->error + used, 80, ") %s", fault);
  return SHMB_BAD_INPUT;
}
