! One mistake for --check in each of Fortran's three bindings, on two ranks.
subroutine with_header(rank)
  implicit none
  include 'mpif.h'
  integer :: rank, total, operation, error
  operation = merge(MPI_SUM, MPI_MAX, rank == 0)
  total = rank
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, operation, MPI_COMM_WORLD, error) ! header
end subroutine

subroutine with_module()
  use mpi
  implicit none
  integer :: copy, error
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error) ! module
end subroutine

program mistakes
  use mpi_f08
  implicit none
  integer :: rank
  integer, asynchronous :: numbers(4) = 0
  type(MPI_Request) :: requests(1)
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call with_header(rank)
  call with_module()
  if (rank == 0) then
    call MPI_Isend(numbers, 4, MPI_INTEGER, 1, 1, MPI_COMM_WORLD, requests(1)) ! modern send
  else
    call MPI_Irecv(numbers, 4, MPI_REAL, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, requests(1)) ! modern receive
  end if
  call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE)
  call MPI_Finalize()
end program
