! The same simulation as gray_scott.c, in one process.
!
!   gray-scott-fortran META [N [STEPS]]
program gray_scott
  use shmbridge
  implicit none
  integer, parameter :: dp = selected_real_kind(15), time_steps_per_push = 20
  type(shmb_producer) :: shared
  real(dp), pointer :: now(:, :, :, :), before(:, :, :, :)
  real(dp), allocatable :: scratch(:, :, :, :)
  character(4096) :: meta
  integer :: n, steps, step, turn, middle

  call get_command_argument(1, meta)
  n = argument(2, 64); steps = argument(3, 100); middle = n/2 + 1
  allocate (scratch(0:n + 1, 0:n + 1, 0:n + 1, 2))

  call shared%open(meta, [n, n, n, 2], ghosts=[1, 1, 1, 0], names=[character(8) :: "x", "y", "z", "chemical"], &
                   buffers=4, stream=[character(32) :: "rank: 8", "nonneg: true", "save: gray-scott.npz"])
  do step = 1, steps
    now(0:n + 1, 0:n + 1, 0:n + 1, 1:2) => shared%values
    if (step == 1) then
      now(:, :, :, 1) = 1; now(:, :, :, 2) = 0
      now(middle - 3:middle + 3, middle - 4:middle + 4, middle - 5:middle + 5, 1) = 0.25_dp
      now(middle - 3:middle + 3, middle - 4:middle + 4, middle - 5:middle + 5, 2) = 0.33_dp
    else
      before(0:n + 1, 0:n + 1, 0:n + 1, 1:2) => shared%previous
      do turn = 1, time_steps_per_push/2
        call time_step(before, scratch)
        call time_step(scratch, now)
        before => now
      end do
    end if
    call shared%push()
  end do
  call shared%wait()
  print "(i0, a, g0.6)", size(shared%factor(1), 1), " steps, largest weight ", maxval(shared%weights())
  call shared%close()
  deallocate (scratch)

contains

  ! Of `c`, only the ghosts change.
  subroutine time_step(c, next)
    real(dp), intent(inout) :: c(0:n + 1, 0:n + 1, 0:n + 1, 2), next(0:n + 1, 0:n + 1, 0:n + 1, 2)
    real(dp), parameter :: feed = 0.02_dp, kill = 0.048_dp, diffusion(2) = [0.2_dp, 0.1_dp]
    real(dp) :: u, v, laplacian(2)
    integer :: x, y, z

    c(0, :, :, :) = c(n, :, :, :); c(n + 1, :, :, :) = c(1, :, :, :)
    c(:, 0, :, :) = c(:, n, :, :); c(:, n + 1, :, :) = c(:, 1, :, :)
    c(:, :, 0, :) = c(:, :, n, :); c(:, :, n + 1, :) = c(:, :, 1, :)
    do z = 1, n; do y = 1, n; do x = 1, n
      u = c(x, y, z, 1); v = c(x, y, z, 2)
      laplacian = (c(x - 1, y, z, :) + c(x + 1, y, z, :) + c(x, y - 1, z, :) + c(x, y + 1, z, :) &
                   + c(x, y, z - 1, :) + c(x, y, z + 1, :))/6 - [u, v]
      next(x, y, z, :) = [u, v] + diffusion*laplacian + [feed*(1 - u) - u*v*v, u*v*v - (feed + kill)*v]
    end do; end do; end do
  end subroutine

  integer function argument(position, default)
    integer, intent(in) :: position, default
    character(32) :: text
    call get_command_argument(position, text)
    argument = default
    if (text /= "") read (text, *) argument
  end function
end program
