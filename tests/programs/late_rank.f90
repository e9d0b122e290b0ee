! In each step the last rank works, by sleeping, while the others wait for it.
program late_rank
  use, intrinsic :: iso_c_binding, only: c_int
  use mpi
  implicit none
  interface
    subroutine usleep(microseconds) bind(c)
      import :: c_int
      integer(c_int), value :: microseconds
    end subroutine
  end interface
  integer :: rank, ranks, total, step, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  do step = 1, 5
    if (rank == ranks - 1) call usleep(250000)
    call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error) ! waits
  end do
  call MPI_Finalize(error)
end program
