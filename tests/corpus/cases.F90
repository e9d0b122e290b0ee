! Cases in Fortran, with the arguments of main.c. They are built for each of the three bindings.
program cases
#if BINDING == 2008
  use mpi_f08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif
#if BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  character(60) :: word
  integer :: rank, left, right, error, index
  integer, asynchronous :: sent(8) = 0, got(8) = 0
  logical :: bad
  HANDLE(MPI_Comm) :: comm
  HANDLE(MPI_Request) :: request

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  left = mod(rank + 3, 4)
  right = mod(rank + 1, 4)
  call get_command_argument(1, word)
  bad = word == 'faulty'
  do index = 2, command_argument_count()
    call get_command_argument(index, word)
    select case (word)
    case ('skipped_reduce') ! order
      if (.not. bad .or. rank /= 0) call MPI_Reduce(sent, got, 1, MPI_INTEGER, MPI_SUM, 0, MPI_COMM_WORLD, error)
    case ('operations_differ') ! arguments
      call MPI_Allreduce(MPI_IN_PLACE, got, 2, MPI_INTEGER, merge(MPI_MIN, MPI_MAX, bad .and. rank == 1), &
                         MPI_COMM_WORLD, error)
    case ('tags_differ') ! deadlock
      call MPI_Sendrecv(sent, 1, MPI_INTEGER, right, 1, got, 1, MPI_INTEGER, left, merge(2, 1, bad), &
                        MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
    case ('integer_received_as_real') ! types
      call MPI_Sendrecv(sent, 2, MPI_INTEGER, right, 1, got, 2, merge(MPI_REAL, MPI_INTEGER, bad), MPI_ANY_SOURCE, 1, &
                        MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
    case ('send_buffer_changed') ! buffers
      call MPI_Isend(sent, 4, MPI_INTEGER, right, 2, MPI_COMM_WORLD, request, error)
      sent(merge(4, 5, bad)) = 9
      call MPI_Recv(got, 4, MPI_INTEGER, left, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
      call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    case ('communicator_not_freed') ! leak
      call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
      if (.not. bad) call MPI_Comm_free(comm, error)
    case default
      stop 2
    end select
  end do
  call MPI_Finalize(error)
end program
