! Every rank receives before it sends, or with an argument the last one writes through a null pointer.
module halo
  use mpi
  implicit none
  integer, pointer :: edge => null()
contains
  subroutine exchange()
    integer :: cell, error
    call MPI_Recv(cell, 1, MPI_INTEGER, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
  end subroutine

  subroutine fill(cell)
    integer, intent(in) :: cell
    edge = cell
  end subroutine
end module

program heat
  use halo
  implicit none
  integer :: rank, ranks, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  print '(a, i0, a)', 'rank ', rank, ': ready'
  flush (6)
  if (command_argument_count() > 0 .and. rank == ranks - 1) call fill(rank)
  call exchange()
  call MPI_Finalize(error)
end program
