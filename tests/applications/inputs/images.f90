! Heat spreads along a ring of images, through gets, puts, events, locks, atomics and collectives.
program images
  use iso_fortran_env
  implicit none
  real(real64), allocatable :: heat(:)[:]
  real(real64) :: total
  type(event_type) :: arrived[*]
  integer(atomic_int_kind) :: tickets[*]
  integer :: visits[*], me, left, right, step

  me = this_image()
  left = modulo(me - 2, num_images()) + 1
  right = modulo(me, num_images()) + 1
  allocate (heat(0:9)[*])
  heat = me**2
  visits = 0
  call atomic_define(tickets, 0)
  do step = 1, 3
    sync all
    heat(0) = heat(8)[left]
    heat(9)[left] = heat(1)
    sync images (*)
    heat(1:8) = (heat(0:7) + 2*heat(1:8) + heat(2:9))/4
  end do

  call atomic_add(tickets[1], me)
  critical
    visits[1] = visits[1] + 1
  end critical
  event post (arrived[right])
  event wait (arrived)
  total = sum(heat(1:8)**2)
  call co_sum(total)
  sync all
  if (me == 1) print *, total, tickets, visits
end program
