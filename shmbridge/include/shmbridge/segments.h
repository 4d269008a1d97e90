/* Naming, creating, mapping and sweeping segments. */

/* A segment's path, and the run and writer that its header must repeat. */
typedef struct {
  char path[320], run[33];
  uint32_t writer;
} shmb_name_;

__attribute__((format(printf, 3, 4))) SHMB_API shmb_name_ shmb_name_of_(const char *run, uint32_t writer,
                                                                        const char *member, ...) {
  shmb_name_ name = {"", "", writer};
  int used = snprintf(name.path, sizeof name.path, "/dev/shm/shmbridge-%.32s-%" PRIu32 "-", run, writer);
  va_list arguments;
  va_start(arguments, member);
  vsnprintf(name.path + used, sizeof name.path - (size_t)used, member, arguments);
  va_end(arguments);
  snprintf(name.run, sizeof name.run, "%.32s", run);
  return name;
}

SHMB_API int shmb_open_own_(const char *path, int flags) {
  struct stat status;
  int fd = open(path, flags | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK, 0600);
  if (fd < 0) return -1;
  if (!fstat(fd, &status) && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
      !(flags & O_CREAT && fchmod(fd, 0600)))
    return fd;
  close(fd);
  errno = EACCES;
  return -1;
}

SHMB_API shmb_status shmb_reserve_(char *error, int fd, uint64_t size) {
  struct statvfs space;
  uint64_t spare = fstatvfs(fd, &space) || !space.f_blocks ? UINT64_MAX : (uint64_t)space.f_bavail * space.f_frsize;
  int code = size > spare ? ENOSPC : EINTR;
  while (code == EINTR) code = posix_fallocate(fd, 0, (off_t)size); /* or the first touch could be SIGBUS */
  if (!code) return SHMB_OK;
  return shmb_say_(error, SHMB_FAILURE,
                   "/dev/shm: %s: %" PRIu64 " bytes are needed and %" PRIu64
                   " are free; run `shmbridge clean`, or enlarge it (docker run --shm-size=SIZE)",
                   strerror(code), size, spare);
}

SHMB_API shmb_header shmb_header_(shmb_name_ name, uint32_t kind, uint64_t size) {
  shmb_header header = {{0}, SHMB_VERSION, kind, size, {0}, name.writer, 0};
  memcpy(header.magic, "SHMBRIDG", 8);
  memcpy(header.run, name.run, 32);
  return header;
}

SHMB_API shmb_status shmb_expect_(char *error, const char *path, const shmb_header *found, shmb_header expected) {
  if (memcmp(found->magic, expected.magic, 8)) return shmb_say_(error, SHMB_BAD_INPUT, "%s: wrong magic number", path);
  if (found->version != SHMB_VERSION)
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected format version 1, found %" PRIu32, path, found->version);
  if (found->size != expected.size)
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: expected %" PRIu64 " bytes, found %" PRIu64, path, found->size,
                     expected.size);
  if (memcmp(found, &expected, offsetof(shmb_header, reserved)))
    return shmb_say_(error, SHMB_BAD_INPUT, "%s: the header names another kind, run or writer", path);
  return SHMB_OK;
}

SHMB_API void shmb_unmap_(shmb_mapping_ *mapping) {
  if (mapping->start) munmap(mapping->start, mapping->size);
  mapping->start = NULL;
}

SHMB_API shmb_status shmb_mmap_(char *error, shmb_mapping_ *mapping, int fd, uint64_t size, int protection) {
  void *start = mmap(NULL, size, protection, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return shmb_say_(error, SHMB_FAILURE, "cannot map shared memory: %s", strerror(errno));
  mapping->start = (char *)start, mapping->size = size;
  return SHMB_OK;
}

SHMB_API shmb_status shmb_create_(char *error, shmb_mapping_ *mapping, shmb_name_ name, uint64_t size) {
  int fd = shmb_open_own_(name.path, O_RDWR | O_CREAT | O_EXCL);
  if (fd < 0) return shmb_say_(error, SHMB_FAILURE, "cannot create %s: %s", name.path, strerror(errno));
  shmb_status status = shmb_reserve_(error, fd, size);
  if (!status) status = shmb_mmap_(error, mapping, fd, size, PROT_READ | PROT_WRITE);
  if (status) unlink(name.path);
  close(fd);
  return status;
}

/* Maps a segment, and copies out its `header_size` first bytes, so that they cannot change once checked. */
SHMB_API shmb_status shmb_map_(char *error, shmb_mapping_ *mapping, shmb_name_ name, uint32_t kind, void *header,
                               size_t header_size) {
  struct stat file;
  shmb_status status;
  int fd = shmb_open_own_(name.path, O_RDONLY);
  if (fd < 0) return shmb_say_(error, SHMB_BAD_INPUT, "cannot open %s: %s", name.path, strerror(errno));
  if (fstat(fd, &file) || pread(fd, header, header_size, 0) != (ssize_t)header_size) {
    status = shmb_say_(error, SHMB_BAD_INPUT, "%s: expected at least %zu bytes", name.path, header_size);
  } else {
    uint64_t size = (uint64_t)file.st_size;
    status = shmb_expect_(error, name.path, (const shmb_header *)header, shmb_header_(name, kind, size));
    if (!status) status = shmb_mmap_(error, mapping, fd, size, PROT_READ);
  }
  close(fd);
  return status;
}

SHMB_API shmb_status shmb_out_of_memory_(char *error) { return shmb_say_(error, SHMB_FAILURE, "out of memory"); }

SHMB_API uint64_t shmb_align_(uint64_t offset) { return (offset + 63) / 64 * 64; }
SHMB_API uint64_t shmb_width_(uint32_t type) { return type <= SHMB_U32 || type == SHMB_F32 ? 4 : 8; }

SHMB_API int shmb_fits_(const shmb_mapping_ *mapping, uint64_t offset, uint64_t count, uint64_t width) {
  return offset && offset % 64 == 0 && offset <= mapping->size && count <= (mapping->size - offset) / width;
}

/* Calls `visit` with each segment in /dev/shm that is named as ours are, and whose path starts with `prefix`. */
SHMB_API void shmb_list_(const char *prefix, void (*visit)(shmb_name_ name, int is_control)) {
  DIR *folder = opendir("/dev/shm");
  for (struct dirent *entry; folder && (entry = readdir(folder));) {
    char run[33], digits[10], member[81];
    if (sscanf(entry->d_name, "shmbridge-%32[0-9a-f]-%9[0-9]-%80[a-z0-9.-]", run, digits, member) != 3) continue;
    shmb_name_ name = shmb_name_of_(run, (uint32_t)strtoul(digits, NULL, 10), "%s", member);
    if (strlen(run) == 32 && !strcmp(name.path + strlen("/dev/shm/"), entry->d_name) &&
        !strncmp(name.path, prefix, strlen(prefix)))
      visit(name, !strcmp(member, "control"));
  }
  if (folder) closedir(folder);
}

SHMB_API void shmb_remove_member_(shmb_name_ name, int is_control) {
  if (!is_control) unlink(name.path);
}

SHMB_API void shmb_remove_members_(const char *run, uint32_t writer, const char *prefix) {
  shmb_name_ start = shmb_name_of_(run, writer, "%s", prefix);
  shmb_list_(start.path, shmb_remove_member_);
}

SHMB_API void shmb_sweep_one_(shmb_name_ name, int is_control) {
  shmb_name_ control = shmb_name_of_(name.run, name.writer, "control");
  struct stat status;
  int fd = shmb_open_own_(control.path, O_RDWR);
  if (fd < 0) {
    int is_orphan = errno == ENOENT && !is_control;
    if (is_orphan && !lstat(name.path, &status) && status.st_uid == geteuid()) unlink(name.path);
    return;
  }
  if (shmb_lock_(fd, F_WRLCK, SHMB_USERS_BYTE) && shmb_is_at_(fd, control.path)) {
    shmb_remove_members_(name.run, name.writer, "");
    unlink(control.path);
  }
  close(fd);
}
