! Fortran's arrays and derived types, for a debugger to show.
program arrays
  implicit none
  type particle
    integer :: id
    real :: position(3)
  end type
  type(particle) :: first
  real(8), allocatable :: field(:, :), unused(:)
  first = particle(4, [1.0, 2.0, 3.0])
  allocate (field(-1:298, 400))
  field = 0
  field(-1, 2) = 5
  print *, first%id, field(0, 2), allocated(unused)
end program
