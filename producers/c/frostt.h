/* A streaming FROSTT reader for the example producers: it cuts a plain text file into slabs with equal shares of the
 * nonzeros, and reads each slab straight into shared memory. `shmbridge publish` takes more kinds of file. */
#ifndef FROSTT_H
#define FROSTT_H

#include "shmbridge.h"

typedef struct {
  int order, sorted;
  int64_t base, nnz, shape[SHMB_MAX_MODES];
} frostt_summary;

typedef void frostt_visitor(void *context, int order, const int64_t *coordinate, double value);

/* Returns how many numbers the line holds, or -1. */
static inline int frostt_split(char *line, double *numbers) {
  int count = 0;
  line[strcspn(line, "#")] = 0;
  for (char *end; *(line += strspn(line, " \t\r\n")); line = end, count++) {
    if (count > SHMB_MAX_MODES) return -1;
    numbers[count] = strtod(line, &end);
    if (end == line || !strchr(" \t\r\n", *end) || !isfinite(numbers[count])) return -1;
  }
  return count;
}

static inline shmb_status frostt_scan(shmb_producer *p, const char *path, frostt_visitor *visit, void *context) {
  struct stat status;
  FILE *file = stat(path, &status) || !S_ISREG(status.st_mode) ? NULL : fopen(path, "r");
  char *line = NULL;
  size_t capacity = 0;
  int64_t number = 0, coordinate[SHMB_MAX_MODES];
  int order = 0, good = 1;
  if (!file) return snprintf(p->error, sizeof p->error, "cannot read %.900s as a regular file", path), SHMB_BAD_INPUT;
  for (ssize_t length; good && (length = getline(&line, &capacity, file)) > 0;) {
    double numbers[SHMB_MAX_MODES + 1];
    good = strlen(line) == (size_t)length;
    int count = frostt_split(line + (!number++ && !strncmp(line, "\xEF\xBB\xBF", 3) ? 3 : 0), numbers);
    if (!count) continue;
    if (!order) order = count - 1;
    good &= order > 0 && count == order + 1;
    for (int k = 0; good && k < order; k++)
      good = numbers[k] >= 0 && numbers[k] < 0x1p53 && (double)(coordinate[k] = (int64_t)numbers[k]) == numbers[k];
    if (good) visit(context, order, coordinate, numbers[order]);
  }
  good &= order > 0 && !ferror(file);
  free(line);
  fclose(file);
  if (good) return SHMB_OK;
  snprintf(p->error, sizeof p->error,
           "%.900s: line %" PRId64
           ": expected plain text: whole indices and a finite value, "
           "separated by blanks, as many on every line",
           path, number);
  return SHMB_BAD_INPUT;
}

typedef struct {
  frostt_summary *summary;
  int64_t previous[SHMB_MAX_MODES];
} frostt_survey;

static inline void frostt_note(void *context, int order, const int64_t *coordinate, double value) {
  frostt_survey *survey = (frostt_survey *)context;
  frostt_summary *summary = survey->summary;
  int64_t rise = !summary->nnz++;
  (void)value;
  summary->order = order;
  for (int k = 0; k < order; k++) {
    if (!rise) rise = coordinate[k] - survey->previous[k];
    if (!coordinate[k]) summary->base = 0;
    if (coordinate[k] > summary->shape[k]) summary->shape[k] = coordinate[k];
    survey->previous[k] = coordinate[k];
  }
  summary->sorted &= rise > 0;
}

/* Indices count from 1, or from 0 if any is 0. */
static inline shmb_status frostt_summarise(shmb_producer *p, const char *path, frostt_summary *summary) {
  frostt_survey survey = {summary, {0}};
  memset(summary, 0, sizeof *summary);
  summary->base = summary->sorted = 1;
  shmb_status status = frostt_scan(p, path, frostt_note, &survey);
  for (int k = 0; k < summary->order; k++) summary->shape[k] += 1 - summary->base;
  return status;
}

typedef struct {
  int mode;
  int64_t base, shift, width, bins, *counts, filled; /* counts[b] nonzeros have an index in bin b, of `width` indices */
  const shmb_part *part;
} frostt_slabs;

static inline void frostt_count(void *context, int order, const int64_t *coordinate, double value) {
  frostt_slabs *slabs = (frostt_slabs *)context;
  int64_t bin = slabs->mode < order ? (coordinate[slabs->mode] - slabs->base) / slabs->width : -1;
  (void)value;
  if (0 <= bin && bin < slabs->bins) slabs->counts[bin]++;
}

static inline void frostt_keep(void *context, int order, const int64_t *coordinate, double value) {
  frostt_slabs *slabs = (frostt_slabs *)context;
  const shmb_part *part = slabs->part;
  int64_t shifted[SHMB_MAX_MODES] = {0};
  for (int k = 0; k < order; k++) shifted[k] = coordinate[k] + slabs->shift;
  if (part->info.starts[slabs->mode] <= shifted[slabs->mode] && shifted[slabs->mode] < part->info.stops[slabs->mode] &&
      slabs->filled++ < part->nnz)
    shmb_set_entry(part, slabs->filled - 1, shifted, value);
}

/* Begins the parts, and adds slabs `first` to `last` (half-open) of `of`, cut along the longest mode. */
static inline shmb_status frostt_load(shmb_producer *p, const char *path, const frostt_summary *summary,
                                      shmb_layout layout, int first, int last, int of) {
  frostt_slabs slabs = {0, summary->base, 0, 0, 1 << 20, NULL, 0, NULL};
  uint8_t modes[SHMB_MAX_MODES];
  int64_t starts[SHMB_MAX_MODES], stops[SHMB_MAX_MODES], bin = 0, taken = 0;
  for (int k = 0; k < summary->order; k++) {
    modes[k] = (uint8_t)k;
    if (summary->shape[k] > summary->shape[slabs.mode]) slabs.mode = k;
  }
  layout.sorted_by = summary->sorted ? modes : NULL;
  shmb_status status = shmb_begin_parts(p, summary->order, summary->shape, layout);
  if (status) return status;
  for (int k = 0; k < summary->order; k++) starts[k] = layout.base, stops[k] = layout.base + summary->shape[k];
  int64_t length = summary->shape[slabs.mode];
  slabs.shift = layout.base - summary->base, slabs.width = (length + slabs.bins - 1) / slabs.bins;
  if (!(slabs.counts = (int64_t *)calloc((size_t)slabs.bins, sizeof *slabs.counts)))
    return strcpy(p->error, "out of memory"), SHMB_FAILURE;
  status = frostt_scan(p, path, frostt_count, &slabs);
  stops[slabs.mode] = layout.base;
  for (int slab = 0; !status && slab < last; slab++) {
    int64_t nnz = 0, target = summary->nnz * (slab + 1) / of;
    while (bin < slabs.bins && (slab == of - 1 || taken + nnz + slabs.counts[bin] / 2 < target))
      nnz += slabs.counts[bin++];
    taken += nnz, starts[slabs.mode] = stops[slabs.mode];
    stops[slabs.mode] = layout.base + (bin * slabs.width < length ? bin * slabs.width : length);
    if (slab < first || (status = shmb_add_part(p, starts, stops, nnz))) continue;
    slabs.part = &p->parts[p->part_count - 1], slabs.filled = 0;
    if (!(status = frostt_scan(p, path, frostt_keep, &slabs)) && slabs.filled != nnz)
      strcpy(p->error, "the file changed while it was read"), status = SHMB_BAD_INPUT;
  }
  free(slabs.counts);
  return status;
}

#endif
