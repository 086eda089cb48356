! job.py on several ranks.
program job
    use, intrinsic :: iso_c_binding, only: c_int
    use, intrinsic :: iso_fortran_env, only: int64, output_unit, real64
    use mpi_f08
    use millpond_mpi
    implicit none
    interface
        integer(c_int) function raise(signal) bind(c)
            import :: c_int
            integer(c_int), value :: signal
        end function
    end interface
    integer(c_int), parameter :: SIGKILL = 9
    type(millpond_store) :: store
    type(millpond_stream) :: heat
    real(real64), allocatable, target :: T(:)
    integer :: rank, ranks, before, done, step, i

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    allocate (T(600/ranks), source=0.0_real64)
    before = rank*size(T)

    call millpond_open_mpi('out', MPI_COMM_WORLD, store)
    call millpond_stream_open(store, 'heat', heat, 'keep=3 drain=lazy')
    call millpond_protect(heat, 'T', T, shape=[600_int64], start=[before + 1_int64])
    call millpond_resume(heat, done)
    if (rank == 0) print '("resumed ", i0)', done
    do step = done + 1, 9
        T(:) = 2*T + [(before + i - 1 + step, i=1, size(T))]
        call millpond_checkpoint(heat, step)
        if (step == 5 .and. rank == 0) then
            call millpond_checkpoint_wait(heat)
            print '(a)', 'killed after 5'
            flush (output_unit)
            if (raise(SIGKILL) /= 0) error stop 'still alive'
        end if
    end do
    call millpond_close(store)
    if (rank == 0) print '(a)', 'finished'
    call MPI_Finalize()
end program
