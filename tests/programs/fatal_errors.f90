! The last rank ends in the way that the argument names, while the others wait for it.
program fatal_errors
  implicit none
  include 'mpif.h'
  integer :: rank, ranks, error
  character(16) :: how

  call get_command_argument(1, how)
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  if (rank == ranks - 1) call fail(11)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Finalize(error)

contains

  subroutine fail(cell)
    integer, intent(in) :: cell
    real :: cells(10)

    if (how == 'bounds') cells(cell) = 1
    if (how == 'open') open (10, file='absent.dat', status='old')
    if (how == 'error') error stop 5
    if (how == 'stop') stop 6
    if (how == 'abort') call MPI_Abort(MPI_COMM_WORLD, 4, error)
  end subroutine
end program
