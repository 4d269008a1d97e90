/* How a failure reaches the caller: a status, and a message in the handle. */

#define SHMB_TRY_(call)                     \
  do {                                      \
    shmb_status status_ = (call);           \
    if (status_ != SHMB_OK) return status_; \
  } while (0)

__attribute__((format(printf, 3, 4))) SHMB_API shmb_status shmb_say_(char *error, shmb_status status,
                                                                     const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof(((shmb_producer *)0)->error), format, arguments);
  va_end(arguments);
  return status;
}
