! Three ranks with the integer communicators of `use mpi`. The example and the manual use mpi_f08.
program three_ranks
    use mpi
    use millpond_mpi
    use checks, only: check, fails, complete, i8, st
    implicit none
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    type(millpond_writer) :: w
    integer, target :: ids(2), n
    integer :: rank, half, member, members, error

    call millpond_open_mpi('out', MPI_COMM_WORLD, store, status=st)
    call fails('after MPI_Init')
    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call millpond_open_mpi('out', MPI_COMM_NULL, store, status=st)
    call fails('communicator')

    call millpond_open_mpi('refused', MPI_COMM_WORLD, store, merge('memroy=32M', 'memory=32M', rank == 1), st)
    if (rank == 1) call fails('memroy')
    if (rank /= 1) call fails('rank 1 could not open')

    call MPI_Comm_split(MPI_COMM_WORLD, mod(rank, 2), rank, half, error)
    call millpond_open_mpi('out', half, store, status=st)
    call millpond_store_info(store, member, members)
    call check(st == MILLPOND_OK .and. member == rank/2 .and. members == 2 - mod(rank, 2), 'the group')
    call millpond_stream_open(store, merge('even', 'odd ', mod(rank, 2) == 0), stream)
    call millpond_write(stream, 0, w)
    call millpond_put(w, 'grid', reshape([rank, 10 + rank], [1, 2]), i8([members, 2]), i8([member + 1, 1]))
    call complete(w)

    ! One rank's count is beyond its array, and the step aborts on the other too.
    ids = rank
    n = merge(3, 2, rank == 2)
    call millpond_protect_append(stream, 'ids', ids, n)
    call millpond_checkpoint(stream, 1, st)
    if (rank == 2) call fails('room for 2')
    if (st == MILLPOND_OK) call millpond_checkpoint_wait(stream, status=st)
    call check(st == merge(MILLPOND_OK, MILLPOND_ERR_ABORTED, rank == 1), 'the outcome')
    call millpond_close(store)
    call MPI_Finalize(error)
end program
