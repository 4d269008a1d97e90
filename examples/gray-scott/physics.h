/* The Gray-Scott reaction in a periodic cube: u + 2v -> 3v. None of this knows of shmbridge.
 *
 * A proc has a slab of `planes` x n x n cells for each of the two chemicals, with one ghost cell on every side.
 */
#include <mpi.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  int proc, n, first, planes, below, above; /* the last two are the neighbouring procs */
  size_t row, plane, size;            /* in values, ghosts included. `size` is of one chemical */
  double *scratch;
  MPI_Comm comm;
} slab;

static slab own_slab(MPI_Comm comm, int n) {
  int proc, procs;
  MPI_Comm_rank(comm, &proc);
  MPI_Comm_size(comm, &procs);
  slab s = {.comm = comm, .proc = proc, .n = n, .first = n * proc / procs};
  s.below = (proc + procs - 1) % procs, s.above = (proc + 1) % procs;
  s.planes = n * (proc + 1) / procs - s.first;
  if (n < procs) fputs("every proc needs a plane\n", stderr), MPI_Abort(comm, 2);
  s.row = (size_t)n + 2, s.plane = s.row * s.row, s.size = ((size_t)s.planes + 2) * s.plane;
  if (!(s.scratch = calloc(2 * s.size, sizeof *s.scratch))) MPI_Abort(comm, 1);
  return s;
}

/* All u, but for a block of both in the middle. */
static void seed(const slab *s, double *u) {
  for (int x = 0; x < s->planes; x++)
    for (int y = 0; y < s->n; y++)
      for (int z = 0; z < s->n; z++) {
        const size_t at = (size_t)(x + 1) * s->plane + (size_t)(y + 1) * s->row + (size_t)z + 1;
        const int inside = abs(s->first + x - s->n / 2) < 4 && abs(y - s->n / 2) < 5 && abs(z - s->n / 2) < 6;
        u[at] = inside ? 0.25 : 1, u[s->size + at] = inside ? 0.33 : 0;
      }
}

static void fill_ghosts(const slab *s, double *c) {
  const size_t n = (size_t)s->n, last = (size_t)s->planes;
  for (double *plane = c + s->plane; plane <= c + last * s->plane; plane += s->plane) {
    for (double *row = plane + s->row; row <= plane + n * s->row; row += s->row) row[0] = row[n], row[n + 1] = row[1];
    memcpy(plane, plane + n * s->row, s->row * sizeof *c);
    memcpy(plane + (n + 1) * s->row, plane + s->row, s->row * sizeof *c);
  }
  MPI_Sendrecv(c + s->plane, (int)s->plane, MPI_DOUBLE, s->below, 0, c + (last + 1) * s->plane, (int)s->plane,
               MPI_DOUBLE, s->above, 0, s->comm, MPI_STATUS_IGNORE);
  MPI_Sendrecv(c + last * s->plane, (int)s->plane, MPI_DOUBLE, s->above, 1, c, (int)s->plane, MPI_DOUBLE, s->below, 1,
               s->comm, MPI_STATUS_IGNORE);
}

static inline double laplacian(const slab *s, const double *c) {
  return (c[-1] + c[1] + *(c - s->row) + c[s->row] + *(c - s->plane) + c[s->plane]) / 6 - *c;
}

static void time_step(const slab *s, double *from, double *restrict to) {
  const double feed = 0.02, kill = 0.048, du = 0.2, dv = 0.1, dt = 1;
  fill_ghosts(s, from), fill_ghosts(s, from + s->size);
  for (size_t x = 1; x <= (size_t)s->planes; x++)
    for (size_t y = 1; y <= (size_t)s->n; y++)
      for (size_t at = x * s->plane + y * s->row + 1, stop = at + (size_t)s->n; at < stop; at++) {
        const double *u = from + at, *v = u + s->size, reaction = *u * *v * *v;
        to[at] = *u + dt * (du * laplacian(s, u) - reaction + feed * (1 - *u));
        to[s->size + at] = *v + dt * (dv * laplacian(s, v) + reaction - (feed + kill) * *v);
      }
}

/* So many time steps, of which the last lands in `to`. Of `from`, only the ghosts change. */
static void advance(const slab *s, double *from, double *to, int count) {
  for (; count > 0; count--) {
    double *next = count % 2 ? to : s->scratch;
    time_step(s, from, next);
    from = next;
  }
}
