! Hand a tensor, or the steps of a simulation, to shmbridge through shared memory. See docs/fortran.md.
!
! Fortran 2018. Compile shmbridge_fortran.c beside it. Indices and modes count from 1.
! Without `stat`, a call that fails prints why and stops the program. With it, `error` says why.
module shmbridge
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  implicit none
  private

  integer, parameter, public :: shmb_ok = 0, shmb_bad_input = 1, shmb_failure = 2, shmb_timeout = 3
  real(c_double), parameter :: default_timeout = 600

  ! The pointers move with each push, ask and resize. They include the ghosts, in Fortran's order.
  type, public :: shmb_producer
    real(c_double), pointer, contiguous :: values(:) => null(), previous(:) => null()
    real(c_float), pointer, contiguous :: values32(:) => null(), previous32(:) => null() ! with single=.true.
    real(c_double), pointer, contiguous :: cell_weights(:) => null() ! like the values, with cell_weights=.true.
    real(c_float), pointer, contiguous :: cell_weights32(:) => null() ! in their place, with single=.true.
    integer(c_int64_t), pointer, contiguous :: coords(:, :) => null() ! modes x nnz, if it is sparse
    integer(c_int64_t) :: steps = 0, skipped = 0
    character(:), allocatable :: error
    type(c_ptr), private :: handle = c_null_ptr
    logical, private :: is_single = .false.
  contains
    procedure :: open => open_producer, resize, push, ask, wait => wait_for_model, latest, close => close_producer
    procedure :: weights, factor, core
  end type

  type, bind(c) :: view
    type(c_ptr) :: values, previous, coords, cell_weights
    integer(c_int64_t) :: size, previous_size, order, steps, skipped
  end type

  interface
    type(c_ptr) function shmb_fortran_new() bind(c)
      import
    end function
    integer(c_int) function shmb_fortran_open(handle, path, order, bounds, nnz, is_single, has_weights, buffers, &
                                              skips, names, stream, comm) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: path(*), names(*), stream(*)
      integer(c_int), value :: order, is_single, has_weights, buffers, skips
      integer(c_int64_t), intent(in), optional :: bounds(*)
      integer(c_int64_t), value :: nnz
      integer(c_int), intent(in), optional :: comm
    end function
    integer(c_int) function shmb_fortran_resize(handle, nnz) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int64_t), value :: nnz
    end function
    integer(c_int) function shmb_fortran_push(handle, label, timeout) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: label(*)
      real(c_double), value :: timeout
    end function
    integer(c_int) function shmb_fortran_ask(handle, request) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: request(*)
    end function
    integer(c_int) function shmb_fortran_wait(handle, timeout) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), value :: timeout
    end function
    integer(c_int) function shmb_fortran_latest(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function shmb_fortran_close(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    subroutine shmb_fortran_free(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end subroutine
    subroutine shmb_fortran_view(handle, result) bind(c)
      import
      type(c_ptr), value :: handle
      type(view), intent(out) :: result
    end subroutine
    type(c_ptr) function shmb_fortran_error(handle, length) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int64_t), intent(out) :: length
    end function
    type(c_ptr) function shmb_fortran_matrix(handle, mode, lengths) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), value :: mode
      integer(c_int64_t), intent(out) :: lengths(2)
    end function
    integer(c_int64_t) function shmb_fortran_core(handle, cells) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), intent(out), optional :: cells(*)
    end function
  end interface

contains

  ! With `stream`, the settings of a stream to begin, push each step. Without it, ask and wait.
  ! With a communicator, each proc gives the `lower` and `upper` corners of its own box, and every call is collective.
  subroutine open_producer(self, meta, shape, lower, upper, ghosts, names, nnz, single, buffers, skip, stream, comm, &
                           stat, cell_weights)
    class(shmb_producer), intent(inout) :: self
    character(*), intent(in) :: meta
    integer, intent(in) :: shape(:)
    integer, intent(in), optional :: lower(:), upper(:), ghosts(:), nnz, buffers
    character(*), intent(in), optional :: names(:), stream(:)
    logical, intent(in), optional :: single, skip, cell_weights
    class(*), intent(in), optional :: comm ! an integer, whose kind is that of the MPI library's build
    integer, intent(out), optional :: stat
    integer(c_int64_t), allocatable :: bounds(:, :) ! unallocated, and so absent, if the lengths differ
    integer(c_int), allocatable :: comm_handle ! likewise without a communicator
    integer(c_int64_t) :: entries
    logical :: lengths_agree
    integer(c_int) :: sets, skips, has_weights, status
    character(:), allocatable :: all_names, request

    call discard(self)
    if (present(comm)) then
      select type (comm)
      type is (integer(c_int32_t))
        comm_handle = comm
      type is (integer(c_int64_t))
        comm_handle = int(comm, c_int)
      class default
        self%error = "comm must be an integer; under mpi_f08, pass comm%MPI_VAL"
        call fail(self, shmb_bad_input, stat)
        return
      end select
    end if

    allocate (bounds(size(shape), 4))
    bounds(:, 1) = shape
    bounds(:, 2) = 1
    bounds(:, 3) = shape
    bounds(:, 4) = 0
    lengths_agree = .true.
    call set_bounds(2, lower)
    call set_bounds(3, upper)
    call set_bounds(4, ghosts)
    if (present(ghosts) .and. lengths_agree) bounds(:, 4) = clamped(ghosts)
    if (present(names)) lengths_agree = lengths_agree .and. size(names) == size(shape)
    if (.not. lengths_agree) deallocate (bounds)

    all_names = c_null_char
    if (present(names)) all_names = joined(names, c_null_char)
    entries = -1
    if (present(nnz)) entries = nnz
    self%is_single = .false.
    if (present(single)) self%is_single = single
    sets = 1
    if (present(buffers)) sets = clamped(buffers)
    skips = 0
    if (present(skip)) skips = flag(skip)
    has_weights = 0
    if (present(cell_weights)) has_weights = flag(cell_weights)
    request = c_null_char
    if (present(stream)) request = c_new_line//joined(stream, c_new_line)

    self%handle = shmb_fortran_new()
    if (.not. c_associated(self%handle)) error stop "shmbridge: out of memory"
    status = shmb_fortran_open(self%handle, trim(meta)//c_null_char, clamped(size(shape)), bounds, entries, &
                               flag(self%is_single), has_weights, sets, skips, all_names, request, comm_handle)
    call conclude(self, status, stat)
  contains
    subroutine set_bounds(column, given)
      integer, intent(in) :: column
      integer, intent(in), optional :: given(:)
      if (.not. present(given)) return
      lengths_agree = lengths_agree .and. size(given) == size(shape)
      if (lengths_agree) bounds(:, column) = given
    end subroutine
  end subroutine

  ! Gives the next step of a sparse stream so many entries, which are all to be filled.
  subroutine resize(self, nnz, stat)
    class(shmb_producer), intent(inout) :: self
    integer, intent(in) :: nnz
    integer, intent(out), optional :: stat
    call conclude(self, shmb_fortran_resize(opened(self), int(nnz, c_int64_t)), stat)
  end subroutine

  subroutine push(self, label, timeout, stat)
    class(shmb_producer), intent(inout) :: self
    character(*), intent(in), optional :: label
    real, intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = c_null_char
    if (present(label)) text = trim(label)//c_null_char
    call conclude(self, shmb_fortran_push(opened(self), text, seconds(timeout)), stat)
  end subroutine

  subroutine ask(self, settings, stat)
    class(shmb_producer), intent(inout) :: self
    character(*), intent(in) :: settings(:)
    integer, intent(out), optional :: stat
    call conclude(self, shmb_fortran_ask(opened(self), joined(settings, c_new_line)), stat)
  end subroutine

  ! Waits for the model of the round, or of all steps so far.
  subroutine wait_for_model(self, timeout, stat)
    class(shmb_producer), intent(inout) :: self
    real, intent(in), optional :: timeout
    integer, intent(out), optional :: stat
    call conclude(self, shmb_fortran_wait(opened(self), seconds(timeout)), stat)
  end subroutine

  ! Fetches a stream's newest model without waiting. It is not collective.
  subroutine latest(self, stat)
    class(shmb_producer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call conclude(self, shmb_fortran_latest(opened(self)), stat)
  end subroutine

  ! It fails if steps of a stream are lost.
  subroutine close_producer(self, stat)
    class(shmb_producer), intent(inout) :: self
    integer, intent(out), optional :: stat
    if (present(stat)) stat = shmb_ok
    if (c_associated(self%handle)) call conclude(self, shmb_fortran_close(self%handle), stat)
    call discard(self)
  end subroutine

  subroutine discard(self)
    class(shmb_producer), intent(inout) :: self
    integer(c_int) :: ignored
    if (.not. c_associated(self%handle)) return
    ignored = shmb_fortran_close(self%handle)
    call shmb_fortran_free(self%handle)
    self%handle = c_null_ptr
    call forget_arrays(self)
  end subroutine

  subroutine forget_arrays(self)
    class(shmb_producer), intent(inout) :: self
    nullify (self%values, self%previous, self%cell_weights, self%coords)
    nullify (self%values32, self%previous32, self%cell_weights32)
  end subroutine

  ! Returns a copy of the model's weights, which is empty while there is no model.
  function weights(self)
    class(shmb_producer), intent(in) :: self
    real(c_double), allocatable :: weights(:)
    weights = pack(self%factor(0), .true.)
  end function

  ! Returns a copy of a factor, as the mode's length x the rank. In a stream, mode 1 is the step.
  function factor(self, mode)
    class(shmb_producer), intent(in) :: self
    integer, intent(in) :: mode
    real(c_double), allocatable :: factor(:, :)
    real(c_double), pointer :: rows(:, :)
    integer(c_int64_t) :: lengths(2)
    type(c_ptr) :: start
    start = shmb_fortran_matrix(opened(self), clamped(mode), lengths)
    allocate (factor(lengths(2), lengths(1)))
    if (.not. c_associated(start)) return
    call c_f_pointer(start, rows, lengths)
    factor = transpose(rows)
  end function

  ! Returns a Tucker model's core, as a flat copy to reshape by the factors' ranks. It is empty for any other model.
  function core(self)
    class(shmb_producer), intent(in) :: self
    real(c_double), allocatable :: core(:)
    integer(c_int64_t) :: cells
    cells = shmb_fortran_core(opened(self))
    allocate (core(cells))
    cells = shmb_fortran_core(opened(self), core)
  end function

  ! Follows the buffers after a call, and reports its failure.
  subroutine conclude(self, status, stat)
    class(shmb_producer), intent(inout) :: self
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    character(kind=c_char), pointer :: letters(:)
    integer(c_int64_t) :: length
    type(c_ptr) :: message
    type(view) :: now

    call shmb_fortran_view(self%handle, now)
    self%steps = now%steps
    self%skipped = now%skipped
    self%error = ""
    call forget_arrays(self)
    if (c_associated(now%coords)) call c_f_pointer(now%coords, self%coords, [now%order, now%size])
    if (self%is_single) then
      if (c_associated(now%values)) call c_f_pointer(now%values, self%values32, [now%size])
      if (c_associated(now%previous)) call c_f_pointer(now%previous, self%previous32, [now%previous_size])
      if (c_associated(now%cell_weights)) call c_f_pointer(now%cell_weights, self%cell_weights32, [now%size])
    else
      if (c_associated(now%values)) call c_f_pointer(now%values, self%values, [now%size])
      if (c_associated(now%previous)) call c_f_pointer(now%previous, self%previous, [now%previous_size])
      if (c_associated(now%cell_weights)) call c_f_pointer(now%cell_weights, self%cell_weights, [now%size])
    end if
    if (present(stat)) stat = shmb_ok
    if (status == shmb_ok) return
    message = shmb_fortran_error(self%handle, length)
    call c_f_pointer(message, letters, [length])
    self%error = transfer(letters, repeat(" ", length))
    call fail(self, int(status), stat)
  end subroutine

  ! Passes the status on in `stat`. Without that, it prints the producer's error and stops the program.
  subroutine fail(self, status, stat)
    class(shmb_producer), intent(inout) :: self
    integer, intent(in) :: status
    integer, intent(out), optional :: stat
    if (present(stat)) then
      stat = status
      return
    end if
    write (error_unit, "(2a)") "shmbridge: ", self%error
    flush (error_unit)
    call discard(self)
    stop 1
  end subroutine

  type(c_ptr) function opened(self)
    class(shmb_producer), intent(in) :: self
    if (.not. c_associated(self%handle)) error stop "shmbridge: the producer is not open"
    opened = self%handle
  end function

  ! Returns the nearest C int. A default integer may be wider, and must not wrap round to a value that C accepts.
  elemental integer(c_int) function clamped(number)
    integer, intent(in) :: number
    integer, parameter :: most = huge(0_c_int)
    clamped = int(max(-most, min(number, most)), c_int)
  end function

  integer(c_int) function flag(condition)
    logical, intent(in) :: condition
    flag = merge(1_c_int, 0_c_int, condition)
  end function

  real(c_double) function seconds(timeout)
    real, intent(in), optional :: timeout
    seconds = default_timeout
    if (present(timeout)) seconds = timeout
  end function

  ! Returns each text without its trailing blanks and with the `ending`, and then a NUL.
  function joined(texts, ending)
    character(*), intent(in) :: texts(:)
    character, intent(in) :: ending
    character(:), allocatable :: joined
    integer :: n
    joined = ""
    do n = 1, size(texts)
      joined = joined//trim(texts(n))//ending
    end do
    joined = joined//c_null_char
  end function
end module
