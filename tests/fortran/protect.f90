! Protect, checkpoint and resume in one process.
program protect
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    type(millpond_writer) :: w
    integer :: i, done

    call open_stream(store, stream)
    select case (scenario())
    case ('grids'); call grids()
    case ('particles'); call particles()
    case ('refusals'); call refusals()
    case default; error stop 'no such scenario'
    end select
    call millpond_close(store)

contains

    subroutine grids()
        integer, allocatable, target :: t(:, :), other(:, :)
        integer, target :: cycles, inside(3, 2)
        type(millpond_step) :: step
        logical :: found
        allocate (t(0:4, 2), source=reshape([(i, i=1, 10)], [5, 2]))
        cycles = 1
        call millpond_protect(stream, 't', t, halo=[1, 0])
        call millpond_protect(stream, 'cycles', cycles)
        call millpond_resume_step(stream, step, found)
        call millpond_resume(stream, done)
        call check(done == -1 .and. .not. found .and. cycles == 1, 'nothing to resume')
        t = 10*t
        call millpond_checkpoint(stream, 4)
        call millpond_checkpoint_wait(stream, MILLPOND_DRAINED, 60)
        inquire (file='out/s/4/zarr.json', exist=found)
        t = -1
        cycles = 0
        call millpond_resume(stream, done)
        call check(found .and. done == 4 .and. cycles == 1, 'the step')
        call check(all([t] == [-1, 20, 30, 40, -1, -1, 70, 80, 90, -1]), 'the interior alone')

        allocate (other(3, 2), source=7)
        call millpond_protect(stream, 't', other)
        call millpond_unprotect(stream, 'cycles')
        call millpond_write(stream, 5, w)
        call millpond_put_protected(w)
        call complete(w)
        call millpond_resume_step(stream, step, found)
        call millpond_read(step, 't', inside)
        call check(found .and. all(inside == 7), 'the array that replaced it')
        call millpond_variable(step, 'cycles', status=st)
        call fails('cycles', MILLPOND_ERR_NOT_FOUND)
        call millpond_step_close(step)
        call millpond_protect(stream, 't', t)
        call millpond_resume(stream, done, st)
        call fails('is stored as')
        call check(t(1, 1) == 20, 'nothing is filled')
    end subroutine

    subroutine particles()
        integer(int16), allocatable, target :: x(:, :)
        integer, target :: ids(8), n
        integer(int64), target :: long
        type(millpond_stream) :: again
        ids = [(i, i=1, 8)]
        allocate (x(2, 5), source=reshape([(int(i, int16), i=1, 10)], [2, 5]))
        call millpond_protect_append(stream, 'x', x, n)
        call millpond_protect_append(stream, 'ids', ids, n)
        n = 6
        call millpond_checkpoint(stream, 0, st)
        call fails('"x" is 6, but it was protected with room for 5')
        call millpond_checkpoint_wait(stream, status=st)
        call check(st == MILLPOND_ERR_ABORTED, 'the step aborted')
        n = 3
        call millpond_stream_open(store, 's', again)
        call millpond_checkpoint(again, 0)
        call millpond_checkpoint_wait(again)

        call millpond_resume_count(stream, 'x', long)
        call check(long == 3, 'the count to allocate')
        x = 0
        ids = 0
        n = 0
        call millpond_protect_append(stream, 'x', x(:, :2), n)
        call millpond_resume(stream, done, st)
        call fails('"x" has 3 rows for this rank, but room for 2')
        call check(all(ids == 0) .and. n == 0, 'nothing is filled')
        long = 0
        call millpond_protect_append(stream, 'x', x, long)
        call millpond_resume(stream, done)
        call check(done == 0 .and. n == 3 .and. long == 3, 'the counts')
        call check(all([x] == [1, 2, 3, 4, 5, 6, 0, 0, 0, 0]) .and. sum(ids) == 6, 'the rows')

        long = 0
        call millpond_write(stream, 1, w)
        call millpond_put_protected(w)
        call complete(w)
        call millpond_protect_append(stream, 'x', x, n)
        call millpond_resume(stream, done, st)
        call fails('share a count')
        call millpond_unprotect(stream, 'ids')
        call millpond_resume(stream, done)
        call check(done == 1 .and. n == 0, 'no particles')
    end subroutine

    subroutine refusals()
        type :: particle
            real :: x, v
        end type
        type(particle), target :: gas(4)
        real, target :: t(4, 4)
        real, allocatable, target :: unallocated(:)
        real, pointer :: view(:)
        integer, target :: n
        call millpond_protect(stream, 't', t(2:3, 2:3), status=st)
        call fails('must be contiguous')
        call millpond_protect(stream, 't', t(4:1:-1, 1), status=st)
        call fails('must be contiguous')
        call millpond_protect(stream, 't', gas%v, status=st)
        call fails('must be contiguous')
        view => gas%v
        call millpond_protect_append(stream, 't', view, n, st)
        call fails('must be contiguous')
        call millpond_protect(stream, 't', unallocated, status=st)
        call fails('not allocated')
        call millpond_protect_append(stream, 't', t(1, 1), n, st)
        call fails('a scalar')
        call millpond_protect_append(stream, '..', t, n, st)
        call fails('..')
        call millpond_unprotect(stream, 't', st)
        call fails('not protected', MILLPOND_ERR_NOT_FOUND)
        call millpond_write(stream, 0, w)
        call millpond_put_nocopy(w, 't', gas%v, status=st)
        call fails('must be contiguous')
        call millpond_append_nocopy(w, 't', t(1, :), status=st)
        call fails('must be contiguous')
        call complete(w)
    end subroutine
end program
