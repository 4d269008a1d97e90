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
    type(c_ptr) :: values, previous, coords
    integer(c_int64_t) :: size, previous_size, order, steps, skipped
  end type

  interface
    type(c_ptr) function shmb_fortran_new() bind(c)
      import
    end function
    integer(c_int) function shmb_fortran_open(handle, path, order, bounds, nnz, is_single, buffers, skips, names, &
                                              stream, comm) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: path(*), names(*), stream(*)
      integer(c_int), value :: order, is_single, buffers, skips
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
  subroutine open_producer(self, meta, shape, lower, upper, ghosts, names, nnz, single, buffers, skip, stream, comm, stat)
    class(shmb_producer), intent(inout) :: self
    character(*), intent(in) :: meta
    integer, intent(in) :: shape(:)
    integer, intent(in), optional :: lower(:), upper(:), ghosts(:), nnz, buffers
    character(*), intent(in), optional :: names(:), stream(:)
    logical, intent(in), optional :: single, skip
    integer(c_int), intent(in), optional :: comm
    integer, intent(out), optional :: stat
    integer(c_int64_t), allocatable :: bounds(:, :)
    integer(c_int64_t) :: entries
    logical :: lengths_agree
    integer(c_int) :: sets, skips
    character(:), allocatable :: all_names, request

    call discard(self)
    allocate (bounds(size(shape), 4))
    lengths_agree = .true.
    bounds(:, 1) = shape; bounds(:, 2) = 1; bounds(:, 3) = shape; bounds(:, 4) = 0
    entries = -1; sets = 1; skips = 0; all_names = c_null_char; request = c_null_char; self%is_single = .false.
    call set_bounds(2, lower); call set_bounds(3, upper); call set_bounds(4, ghosts)
    if (present(names)) lengths_agree = lengths_agree .and. size(names) == size(shape)
    if (.not. lengths_agree) deallocate (bounds)
    if (present(names)) all_names = joined(names, c_null_char)
    if (present(nnz)) entries = nnz
    if (present(single)) self%is_single = single
    if (present(buffers)) sets = buffers
    if (present(skip)) skips = merge(1, 0, skip)
    if (present(stream)) request = c_new_line//joined(stream, c_new_line)
    self%handle = shmb_fortran_new()
    if (.not. c_associated(self%handle)) error stop "shmbridge: out of memory"
    call conclude(self, shmb_fortran_open(self%handle, trim(meta)//c_null_char, size(shape), bounds, entries, &
                                          merge(1, 0, self%is_single), sets, skips, all_names, request, comm), stat)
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

  ! For the model of the round, or of all steps so far.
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
    nullify (self%values, self%previous, self%values32, self%previous32, self%coords)
  end subroutine

  ! Empty while there is no model.
  function weights(self)
    class(shmb_producer), intent(in) :: self
    real(c_double), allocatable :: weights(:)
    weights = pack(self%factor(0), .true.)
  end function

  ! A copy, as the mode's length x the rank. In a stream, mode 1 is the step.
  function factor(self, mode)
    class(shmb_producer), intent(in) :: self
    integer, intent(in) :: mode
    real(c_double), allocatable :: factor(:, :)
    real(c_double), pointer :: rows(:, :)
    integer(c_int64_t) :: lengths(2)
    type(c_ptr) :: start
    start = shmb_fortran_matrix(opened(self), mode, lengths)
    allocate (factor(lengths(2), lengths(1)))
    if (.not. c_associated(start)) return
    call c_f_pointer(start, rows, lengths)
    factor = transpose(rows)
  end function

  ! Of a Tucker model, as a flat copy to reshape by the factors' ranks. It is empty for any other.
  function core(self)
    class(shmb_producer), intent(in) :: self
    real(c_double), allocatable :: core(:)
    integer(c_int64_t) :: cells
    cells = shmb_fortran_core(opened(self))
    allocate (core(cells))
    cells = shmb_fortran_core(opened(self), core)
  end function

  ! After each call: follows the buffers, and reports a failure.
  subroutine conclude(self, status, stat)
    class(shmb_producer), intent(inout) :: self
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    character(kind=c_char), pointer :: letters(:)
    integer(c_int64_t) :: length
    type(c_ptr) :: message
    type(view) :: now

    call shmb_fortran_view(self%handle, now)
    self%steps = now%steps; self%skipped = now%skipped; self%error = ""
    nullify (self%values, self%previous, self%values32, self%previous32, self%coords)
    if (c_associated(now%coords)) call c_f_pointer(now%coords, self%coords, [now%order, now%size])
    if (self%is_single) then
      if (c_associated(now%values)) call c_f_pointer(now%values, self%values32, [now%size])
      if (c_associated(now%previous)) call c_f_pointer(now%previous, self%previous32, [now%previous_size])
    else
      if (c_associated(now%values)) call c_f_pointer(now%values, self%values, [now%size])
      if (c_associated(now%previous)) call c_f_pointer(now%previous, self%previous, [now%previous_size])
    end if
    if (present(stat)) stat = status
    if (status == shmb_ok) return
    message = shmb_fortran_error(self%handle, length)
    call c_f_pointer(message, letters, [length])
    self%error = transfer(letters, repeat(" ", length))
    if (present(stat)) return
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

  real(c_double) function seconds(timeout)
    real, intent(in), optional :: timeout
    seconds = default_timeout
    if (present(timeout)) seconds = timeout
  end function

  ! Each text without its trailing blanks and with the `ending`, and then a NUL.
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
