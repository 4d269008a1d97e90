/* shmbridge_mpi.h: shmbridge.h's producer for an MPI program, with a writer for each proc of a communicator.
 *
 * Every call here is collective, and gives all procs the same status and the same message in `error`.
 * The calls of shmbridge.h that concern one writer alone, such as shmb_latest and shmb_add_part, work beside these.
 */
#ifndef SHMBRIDGE_MPI_H
#define SHMBRIDGE_MPI_H

#include "shmbridge.h"

#include <mpi.h>

/* As shmb_open, with each proc's own box in the field's `starts` and `stops`. */
SHMB_API shmb_status shmb_mpi_open(shmb_producer *p, MPI_Comm comm, const char *path, const shmb_field *field);
/* As shmb_push. A step is skipped on all procs or on none. */
SHMB_API shmb_status shmb_mpi_push(shmb_producer *p, MPI_Comm comm, const char *label, double timeout);
/* As shmb_ask. */
SHMB_API shmb_status shmb_mpi_ask(shmb_producer *p, MPI_Comm comm, const char *request, const shmb_model *guess);
/* As shmb_wait, for a round or a stream. Every proc gets the model. */
SHMB_API shmb_status shmb_mpi_wait(shmb_producer *p, MPI_Comm comm, double timeout);
/* As shmb_producer_close. */
SHMB_API shmb_status shmb_mpi_close(shmb_producer *p, MPI_Comm comm);

/* ---- In place of shmb_mpi_open, for parts that each proc begins and adds by itself ---- */

/* As shmb_producer_open. */
SHMB_API shmb_status shmb_mpi_start(shmb_producer *p, MPI_Comm comm);
/* Makes each proc's own `status` common: it returns the first failure, and copies its message to all. */
SHMB_API shmb_status shmb_mpi_agree(shmb_producer *p, MPI_Comm comm, shmb_status status);
/* As shmb_publish. BAD_INPUT also if only some procs' parts have cell weights. */
SHMB_API shmb_status shmb_mpi_publish(shmb_producer *p, MPI_Comm comm, const char *path);
/* As shmb_begin_stream. */
SHMB_API shmb_status shmb_mpi_begin_stream(shmb_producer *p, MPI_Comm comm, const char *request);

#include "shmbridge/collective.h"

#endif
