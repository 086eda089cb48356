! All of the module millpond, and opening by communicator. This file is compiled with the program's MPI,
! so the library links none.
module millpond_mpi
    use millpond
    implicit none
    private :: open_f08, open_integer

    ! Collective over `comm`, whose ranks become the group. It succeeds on every rank or on none.
    ! `comm` is a type(MPI_Comm) of mpi_f08 or an integer of mpi, and is not used after the call.
    interface millpond_open_mpi
        module procedure open_f08, open_integer
    end interface

contains

    subroutine open_integer(path, comm, store, options, status)
        use mpi_f08, only: MPI_Comm
        character(*), intent(in) :: path
        integer, intent(in) :: comm
        type(millpond_store), intent(out) :: store
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        call open_f08(path, MPI_Comm(comm), store, options, status)
    end subroutine

    subroutine open_f08(path, comm, store, options, status)
        use, intrinsic :: iso_fortran_env, only: int64
        use mpi_f08
        character(*), intent(in) :: path
        type(MPI_Comm), intent(in) :: comm
        type(millpond_store), intent(out) :: store
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: own_error
        character(80) :: message
        integer(int64) :: nonce
        integer :: rank, ranks, code, ignored, error, worst(2)
        logical :: begun, ended

        call MPI_Initialized(begun)
        call MPI_Finalized(ended)
        if (.not. begun .or. ended) then
            call millpond_fail(MILLPOND_ERR_INVALID, 'MPI is not running; open the store after MPI_Init', &
                               status)
            return
        end if
        error = MPI_ERR_COMM
        if (comm /= MPI_COMM_NULL) call MPI_Comm_rank(comm, rank, error)
        if (error == MPI_SUCCESS) call MPI_Comm_size(comm, ranks, error)
        if (error /= MPI_SUCCESS) then
            call millpond_fail(MILLPOND_ERR_INVALID, 'the communicator is null or not valid', status)
            return
        end if

        nonce = 0
        code = MILLPOND_OK
        if (rank == 0) call millpond_nonce(nonce, code)
        call MPI_Bcast(nonce, 1, MPI_INTEGER8, 0, comm, error)
        if (error /= MPI_SUCCESS) &
            call millpond_fail(MILLPOND_ERR_UNAVAILABLE, 'MPI_Bcast failed while opening the store', code)
        if (code == MILLPOND_OK) call millpond_open_nonce(path, nonce, rank, ranks, store, options, code)

        ! Otherwise the other ranks would wait in their first step for a member that never joined.
        call MPI_Allreduce([code, rank], worst, 1, MPI_2INTEGER, MPI_MAXLOC, comm, error)
        if (error /= MPI_SUCCESS) worst = [MILLPOND_ERR_UNAVAILABLE, rank]
        if (code /= MILLPOND_OK) then
            own_error = millpond_last_error()
            call millpond_fail(code, own_error, status)
        else if (worst(1) /= MILLPOND_OK) then
            call millpond_abandon(store, ignored)
            write (message, '("rank ", i0, " could not open the store; its last error says why")') worst(2)
            call millpond_fail(worst(1), message, status)
        else if (present(status)) then
            status = MILLPOND_OK
        end if
    end subroutine
end module
