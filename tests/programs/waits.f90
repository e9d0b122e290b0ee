! Every rank waits for the others, forty times.
program waits
  use mpi
  implicit none
  integer :: round, error
  call MPI_Init(error)
  do round = 1, 40
    call MPI_Barrier(MPI_COMM_WORLD, error)
  end do
  call MPI_Finalize(error)
end program
