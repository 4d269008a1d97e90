! Two procs, with two rows of a 4 x 3 tensor each. Step t holds t i (j + 1).
program writers
  use, intrinsic :: iso_c_binding
  use, intrinsic :: ieee_arithmetic
  use shmbridge
  implicit none
  interface
    integer(c_int) function start(proc) bind(c)
      import
      integer(c_int) :: proc
    end function
    subroutine finalize() bind(c, name="MPI_Finalize")
    end subroutine
  end interface
  type(shmb_producer) :: shared
  real(c_double), allocatable :: steps(:, :), rows(:, :), columns(:, :)
  real(c_double), pointer :: field(:, :), weights(:, :)
  integer(c_int) :: proc, comm
  integer :: step, n, stat, lower(2), upper(2)

  comm = start(proc)
  lower = [2*proc + 1, 1]; upper = [2*proc + 2, 3]
  call shared%open("x.meta", [4, 3], lower, upper, buffers=2 + proc, skip=.true., comm=comm, stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("x.meta", [4, 3], lower, upper, ghosts=[1], comm=comm, stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("x.meta", [4, 3], lower, upper, names=["a", "a"], comm=comm, stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("x.meta", [4, 3], lower, lower - 1, comm=int(comm, c_int64_t), stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("x.meta", [4, 3], comm=1.0, stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("alone.meta", [4, 3], lower, upper, buffers=2, stream=["rank: 1"], comm=comm)
  call shared%push(timeout=0.0)
  call shared%close(stat)
  print "(i0, 1x, a)", stat, shared%error

  call shared%open("x.meta", [4, 3], lower, upper, nnz=0, buffers=2, stream=["rank: 1        ", "save: saved.npz"], comm=comm)
  do step = 1, 8
    call shared%resize(6)
    do n = 1, 6
      shared%coords(:, n) = [lower(1) + (n - 1)/3, 1 + mod(n - 1, 3)]
      shared%values(n) = real(step*shared%coords(1, n)*(shared%coords(2, n) + 1), c_double)
    end do
    call shared%push()
    call shared%latest()
  end do
  call shared%wait()
  allocate (steps, source=shared%factor(1)); allocate (rows, source=shared%factor(2))
  allocate (columns, source=shared%factor(3))
  n = size(steps, 1)
  step = nint(sum(shared%weights()*steps(n, :)*rows(3, :)*columns(3, :)))
  call shared%close()
  print "(a, f0.1)", "streamed ", real(step)
  flush (6)

  call shared%open("x.meta", [4, 3], lower, upper, stream=["rank: 1"], comm=comm)
  shared%values = ieee_value(0.0_c_double, ieee_positive_inf)
  call shared%push()
  shared%values = 1
  call shared%push(stat=stat)
  print "(i0, 1x, a)", stat, shared%error(1:19)
  call shared%push()
  call shared%wait()
  print "(a, i0)", "refused one, and took ", size(shared%factor(1))
  flush (6)
  call shared%close()

  call shared%open("x.meta", [4, 3], lower, upper, single=.true., comm=comm)
  shared%values32 = 1
  call shared%ask(["rank: 1"])
  call shared%wait()
  print "(a, f0.1)", "asked ", sum(shared%weights()**2) + size(shared%core())
  flush (6)
  call shared%close()

  call shared%open("x.meta", [4, 3], lower, upper, comm=comm)
  shared%values = [(real(n**2 + 7*proc, c_double), n=1, 6)]
  call shared%ask([character(16) :: "method: tucker", "rank: 3"])
  call shared%wait()
  rows = matmul(matmul(shared%factor(1), reshape(shared%core(), [3, 3])), transpose(shared%factor(2)))
  print "(a, 12(1x, i0))", "rebuilt", nint(rows)
  flush (6)
  call shared%close()

  call shared%open("x.meta", [4, 3], lower, upper, cell_weights=proc == 0, comm=comm, stat=stat)
  print "(i0, 1x, a)", stat, shared%error
  call shared%open("x.meta", [4, 3], lower, upper, cell_weights=.true., stream=["rank: 1"], comm=comm, stat=stat)
  print "(i0, 1x, a)", stat, shared%error(1:30)
  call shared%open("x.meta", [4, 3], lower, upper, ghosts=[1, 0], cell_weights=.true., comm=comm)
  field(0:3, 1:3) => shared%values
  weights(0:3, 1:3) => shared%cell_weights
  field(1:2, :) = reshape([(real(n**2 + 7*proc, c_double), n=1, 6)], [2, 3])
  weights(1:2, 2:3) = field(1:2, 2:3) ! The first column keeps its weights of 1.
  call shared%ask([character(20) :: "rank: 1", "tol: 1e-12", "save: weighted.npz"])
  call shared%wait()
  call shared%close()
  call finalize()
end program
