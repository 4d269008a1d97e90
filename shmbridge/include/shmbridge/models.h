/* The families that a reply can have. A new one is its own model_*.h, and a line in each function here. */

SHMB_API void shmb_forget_reply_(shmb_producer *p) {
  shmb_unmap_(&p->model_mapping_);
  memset(&p->model, 0, sizeof p->model);
  p->ht.count = p->tucker.order = 0;
}

SHMB_API shmb_status shmb_read_reply_(shmb_producer *p, const shmb_control_record *record) {
  shmb_name_ name = shmb_name_of_(p->run, record->result_writer, "result-%" PRIu64, record->ticket);
  shmb_table_ table;
  shmb_forget_reply_(p);
  SHMB_TRY_(shmb_check_shape_(p->error, record->order, record->shape, record->base));
  SHMB_TRY_(shmb_map_table_(p->error, &table, &p->model_mapping_, name));
  if (table.info.family == SHMB_FAMILY_CP) return shmb_read_cp_(&table, record, &p->model);
  if (table.info.family == SHMB_FAMILY_HIERARCHICAL_TUCKER) return shmb_read_ht_(&table, record, p);
  if (table.info.family == SHMB_FAMILY_TUCKER) return shmb_read_tucker_(&table, record, p);
  return shmb_refuse_table_(&table);
}
