! pic STORE [STEPS [PARTICLES]]: the two-stream instability, with restart data and diagnostics.
program pic
    use, intrinsic :: iso_fortran_env, only: int64, real64, output_unit
    use mpi_f08
    use millpond_mpi
    use plasma
    implicit none

    integer, parameter :: RESTART_EVERY = 20
    type(millpond_store) :: store
    type(millpond_stream) :: restart, diagnostics
    real(real64), allocatable, target :: particles(:, :)
    integer(int64), allocatable, target :: ids(:)
    integer(int64), target :: total
    integer, target :: n
    real(real64) :: field(CELLS)
    character(4096) :: path
    integer :: rank, ranks, step, done, last

    if (command_argument_count() < 1) error stop 'usage: pic STORE [STEPS [PARTICLES]]'
    call get_command_argument(1, path)
    last = argument(2, default=600, least=0)
    total = argument(3, default=1000000, least=2)

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    call millpond_open_mpi(path, MPI_COMM_WORLD, store)
    call millpond_stream_open(store, 'restart', restart, 'keep=2')
    call millpond_stream_open(store, 'diagnostics', diagnostics, 'priority=1')
    call resume_or_begin()
    ! What was written after that checkpoint is about to be written again.
    call millpond_rewind(diagnostics, done)

    call solve(particles, field)
    do step = done + 1, last
        if (step > 0) then
            call push(particles, field)
            call solve(particles, field)
        end if
        call diagnose(before_restart=mod(step, RESTART_EVERY) == 0)
        if (mod(step, RESTART_EVERY) == 0) call millpond_checkpoint(restart, step)
    end do

    call millpond_close(store)
    call MPI_Finalize()

contains

    subroutine resume_or_begin()
        type(millpond_step) :: saved
        logical :: found
        integer :: p
        call millpond_resume_step(restart, saved, found)
        call millpond_step_close(saved)
        n = int(total*(rank + 1)/ranks - total*rank/ranks)
        if (found) call millpond_resume_count(restart, 'ids', n)
        allocate (particles(2, n), ids(n))
        call millpond_protect_append(restart, 'particles', particles, n)
        call millpond_protect_append(restart, 'ids', ids, n)
        call millpond_protect(restart, 'total', total)
        call millpond_resume(restart, done)
        if (found) then
            if (rank == 0) print '("resumed from step ", i0)', done
            flush (output_unit)
        else
            ids(:) = [(total*rank/ranks + p, p=1, n)]
            call load(particles, ids, total)
        end if
    end subroutine

    subroutine diagnose(before_restart)
        logical, intent(in) :: before_restart
        type(millpond_writer) :: w
        integer :: counts(CELLS, SPEEDS)
        real(real64) :: kinetic
        call phase_space(particles, counts)
        kinetic = kinetic_energy(particles, total)
        call millpond_write(diagnostics, step, w)
        if (rank == 0) then
            call millpond_put(w, 'field', field, dims='x')
            call millpond_put(w, 'phase_space', counts, dims='x,v')
            call millpond_set_attr(w, 'time', step*DT)
            call millpond_set_attr(w, 'length', LENGTH)
            call millpond_set_attr(w, 'speed_max', SPEED_MAX)
            call millpond_set_attr(w, 'field_energy', DX*sum(field**2)/2)
            call millpond_set_attr(w, 'kinetic_energy', kinetic)
        end if
        call millpond_commit(w)
        ! A checkpoint that overtook this step would leave a gap after a crash.
        if (before_restart) call millpond_wait(w)
        call millpond_writer_close(w)
    end subroutine

    integer function argument(position, default, least)
        integer, intent(in) :: position, default, least
        character(32) :: text
        integer :: error
        argument = default
        if (command_argument_count() < position) return
        call get_command_argument(position, text)
        read (text, '(i32)', iostat=error) argument
        if (error /= 0) error stop 'STEPS and PARTICLES are whole numbers'
        if (argument < least) error stop 'STEPS is 0 or more, and PARTICLES 2 or more'
    end function
end program
