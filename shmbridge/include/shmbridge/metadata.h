/* The metadata file: its text, and putting it in place without replacing another's. */

/* Returns how many of the first three lines were understood. */
SHMB_API int shmb_first_lines_(int fd, int *version, char *run, int *writers) {
  char text[128] = {0}, digits[2][10] = {"", ""};
  if (pread(fd, text, sizeof text - 1, 0) < 0) return 0;
  int lines = sscanf(text, "shmbridge: %9[0-9] run: \"%32[0-9a-f]\" writers: %9[0-9]", digits[0], run, digits[1]);
  *version = atoi(digits[0]), *writers = atoi(digits[1]);
  return lines >= 2 && strlen(run) == 32 ? lines : 0;
}

SHMB_API int shmb_alive_here_(const char *run) {
  shmb_name_ name = shmb_name_of_(run, 0, "control");
  int fd = shmb_open_own_(name.path, O_RDONLY), alive = fd >= 0 && shmb_is_held_(fd, SHMB_OWNER_BYTE);
  if (fd >= 0) close(fd);
  return alive;
}

/* Under some mount options of Lustre and NFS, locks succeed, but only this node sees them. */
SHMB_API int shmb_locks_are_local_(int fd) {
  static const char *const local[] = {",localflock", ",noflock", ",nolock", ",local_lock=all", ",local_lock=posix"};
  struct stat file;
  char line[4096];
  unsigned high, low;
  int is_local = !shmb_lock_(fd, F_WRLCK, 1);
  FILE *mounts = fstat(fd, &file) ? NULL : fopen("/proc/self/mountinfo", "re");
  while (mounts && fgets(line, sizeof line, mounts))
    if (sscanf(line, "%*u %*u %u:%u", &high, &low) == 2 && makedev(high, low) == file.st_dev)
      for (size_t n = 0; n < sizeof local / sizeof *local; n++) is_local |= strstr(line, local[n]) != NULL;
  if (mounts) fclose(mounts);
  return is_local;
}

SHMB_API int shmb_is_from_elsewhere_(int fd) {
  char text[512] = {0}, here[256] = {0};
  const char *host = pread(fd, text, sizeof text - 1, 0) > 0 ? strstr(text, "\nhosts: [") : NULL;
  if (!host || gethostname(here, sizeof here - 1)) return 0;
  host += strlen("\nhosts: ["), host += *host == '"';
  return strcspn(host, "\",]") != strlen(here) || strncmp(host, here, strlen(here));
}

/* Moves the draft to `path`, unless a live run's file, or a file that is not metadata, is there. */
SHMB_API shmb_status shmb_install_(shmb_producer *p, const char *draft, const char *path) {
  for (int attempt = 0; attempt < 100; attempt++) {
    char run[33];
    int version, writers, moved = 0;
    const char *refusal = NULL;
    if (!link(draft, path)) return SHMB_OK;
    int no_links = errno == EPERM || errno == EOPNOTSUPP;
    if (errno != EEXIST && !no_links) break;
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno != ENOENT) break;
    if (fd < 0) moved = no_links && !rename(draft, path);
    else if (!shmb_first_lines_(fd, &version, run, &writers)) refusal = "exists and is not shmbridge metadata";
    else if ((strcmp(run, p->run) && (shmb_is_held_(fd, 0) || shmb_alive_here_(run))) ||
             (!shmb_lock_(fd, F_WRLCK, 1) && (errno == EAGAIN || errno == EACCES)))
      refusal = "belongs to a producer that is still running";
    else if (strcmp(run, p->run) && shmb_is_from_elsewhere_(fd) && shmb_locks_are_local_(fd))
      refusal = "was written on another node, and the locks of this file system cannot tell whether it is in use";
    else moved = shmb_is_at_(fd, path) && !rename(draft, path);
    if (fd >= 0) close(fd);
    if (refusal) return shmb_say_(p->error, SHMB_BAD_INPUT, "%s %s; choose another name", path, refusal);
    if (moved) return SHMB_OK;
  }
  return shmb_say_(p->error, SHMB_BAD_INPUT, "cannot write %s: %s", path, strerror(errno));
}

SHMB_API void shmb_remove_metadata_(shmb_producer *p) {
  if (p->metadata_.slot && p->path_ && shmb_is_at_(p->metadata_.fd, p->path_)) unlink(p->path_);
}

/* The host on the first line, then the metadata's line for each part. */
SHMB_API const char *shmb_describe(shmb_producer *p) {
  char host[256] = {0};
  size_t size;
  free(p->description_);
  p->description_ = NULL;
  if (!shmb_is_open_(&p->control_)) return strcpy(p->error, "the handle is not open in this process"), (char *)NULL;
  FILE *text = open_memstream(&p->description_, &size);
  if (!text) return NULL;
  gethostname(host, sizeof host - 1);
  for (char *c = host; *c; c++)
    if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\') *c = '_';
  fprintf(text, "\"%s\"\n", host);
  for (int n = 0; n < p->part_count; n++) {
    const shmb_part_header *info = &p->parts[n].info;
    shmb_name_ name = shmb_name_of_(p->run, p->control_.writer, "part-%" PRIu64 "-%d", p->first_generation_, n);
    fprintf(text, "- {host: \"%s\", segment: %s, box: [", host, name.path + strlen("/dev/shm/"));
    for (uint32_t k = 0; k < info->order; k++)
      fprintf(text, "%s[%" PRId64 ", %" PRId64 "]", k ? ", " : "", info->starts[k], info->stops[k]);
    fprintf(text, "], nnz: %" PRIu64 "}\n", info->nnz);
  }
  return fclose(text) ? NULL : p->description_;
}

SHMB_API int shmb_print_metadata_(int fd, const shmb_control_record *record, int writers, const char *const *texts) {
  int bad = dprintf(fd, "shmbridge: %d\nrun: \"%.32s\"\nwriters: %d\nhosts: [", SHMB_VERSION, record->header.run,
                    writers) < 0;
  for (int w = 0; w < writers; w++)
    bad |= dprintf(fd, "%s%.*s", w ? ", " : "", (int)strcspn(texts[w], "\n"), texts[w]) < 0;
  bad |= dprintf(fd, "]\ngeneration: %" PRIu64 "\nshape: [", record->generation) < 0;
  for (uint32_t k = 0; k < record->order; k++) bad |= dprintf(fd, "%s%" PRId64, k ? ", " : "", record->shape[k]) < 0;
  bad |= dprintf(fd, "]\nbase: %" PRId64 "\nparts:\n", record->base) < 0;
  for (int w = 0; w < writers; w++) bad |= dprintf(fd, "%s", strchr(texts[w], '\n') + 1) < 0;
  return !bad && !fsync(fd);
}

SHMB_API shmb_status shmb_publish(shmb_producer *p, const char *path, int writers, const char *const *descriptions) {
  shmb_control_record record;
  shmb_lease_ file = {0, NULL, 0, 0};
  char draft[4200];
  const char *own = descriptions ? NULL : shmb_describe(p);
  int good = !p->control_.writer && 1 <= writers && writers <= (descriptions ? SHMB_MAX_PARTS : 1), parts = 0;
  if (!descriptions) descriptions = &own;
  for (int w = 0; good && w < writers; w++)
    if ((good = descriptions[w] && strchr(descriptions[w], '\n'))) parts += strchr(descriptions[w], '\n')[1] != 0;
  if (!good || !parts || strlen(path) > 4096)
    return shmb_say_(p->error, SHMB_BAD_INPUT, "writer 0 publishes, with a description of each writer and some part");
  SHMB_TRY_(shmb_peek_(p, &record));
  SHMB_TRY_(shmb_check_shape_(p->error, record.order, record.shape, record.base));
  record.generation = p->first_generation_;

  shmb_status status;
  snprintf(draft, sizeof draft, "%s.%.8s.tmp", path, p->run);
  if (shmb_hold_(&file, shmb_open_own_(draft, O_RDWR | O_CREAT | O_EXCL)) &&
      shmb_print_metadata_(file.fd, &record, writers, descriptions)) {
    shmb_lock_(file.fd, F_WRLCK, 0); /* tells other nodes that we live, where the file system has locks */
    status = shmb_install_(p, draft, path);
  } else {
    status = shmb_say_(p->error, SHMB_BAD_INPUT, "cannot write %s: %s", path, strerror(errno));
  }
  if (file.slot) unlink(draft);
  if (status) return shmb_drop_(&file), status;
  shmb_remove_metadata_(p); /* an earlier file under another name */
  shmb_drop_(&p->metadata_);
  free(p->path_);
  p->metadata_ = file, p->path_ = realpath(path, NULL);
  return SHMB_OK;
}
