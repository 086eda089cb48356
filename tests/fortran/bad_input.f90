! Mistakes give a status and a message in Fortran's terms.
program bad_input
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    type(millpond_writer) :: w, sub
    type(millpond_step) :: step
    integer :: a(4, 3)

    a = 1
    call open_stream(store, stream)
    call millpond_write(stream, 0, w)
    select case (scenario())
    case ('blocks'); call blocks()
    case ('arguments'); call arguments()
    case ('closed_handles'); call closed_handles()
    case default
        print '(a)', millpond_version()
        call millpond_put(w, 'a', a, i8([4, 3]), i8([0, 1]))
        print '(a)', 'went on'
    end select
    call millpond_close(store)

contains

    subroutine assumed_size(x)
        integer, intent(in) :: x(4, *)
        call millpond_put(w, 'a', x, status=st)
    end subroutine

    subroutine blocks()
        integer, pointer :: reserved(:)
        integer(int64), allocatable :: lengths(:)
        real :: wrong_type(4, 3)
        call millpond_put(w, 'a', a, i8([4]), status=st)
        call fails('`shape` has 1 entries, but the array has rank 2')
        call millpond_put(w, 'a', a, i8([4, 3]), i8([1, 1, 1]), status=st)
        call fails('`start` has 3 entries')
        call millpond_put(w, 'a', a, i8([4, 3]), i8([0, 1]), status=st)
        call fails('`start` is [0, 1], but counts from 1')
        call millpond_put(w, 'a', a, i8([4, 9]), i8([2, 1]), status=st)
        call fails('a block of [4, 3] at [2, 1] lies outside the shape [4, 9]')
        call millpond_put(w, 'a', a, i8([4, -3]), status=st)
        call fails('outside the shape [4, -3]')
        call millpond_put(w, 'a', a, start=i8([2, 1]), status=st)
        call fails('"a": `start` needs `shape`')
        call millpond_put(w, 'a', a, halo=[0, 2], status=st)
        call fails('`halo` is [0, 2]')
        call millpond_put(w, 'a', a, halo=[-1, 0], status=st)
        call fails('`halo` is [-1, 0]')
        call millpond_put(w, 'a', a, dims='x,y" copy="false', status=st)
        call fails('double quote')
        call millpond_put(w, 'a', a, as=MILLPOND_U8, status=st)
        call fails('another size')
        call millpond_put(w, 'a', a, as=99, status=st)
        call fails('a constant such as')
        call assumed_size(a)
        call fails('assumed-size')
        call millpond_reserve(w, 'a', reserved, i8([2, 2]), status=st)
        call fails('one entry for each axis')
        call millpond_reserve(w, 'a', reserved, i8([-2]), status=st)
        call fails('cannot be negative')
        call millpond_put(w, 'a', a, status=st)
        call check(st == MILLPOND_OK, 'the step survives')
        call complete(w)

        call millpond_step_open(stream, 0, step)
        call millpond_read(step, 'a', a, i8([1, 2]), status=st)
        call fails('a block of [4, 3] at [1, 2] lies outside the shape [4, 3]')
        call millpond_read(step, 'a', a(:, 1), status=st)
        call fails('"a" has the shape [4, 3], but the array has rank 1')
        call millpond_read(step, 'a', wrong_type, status=st)
        call fails('int32')
        call millpond_shape(step, 'b', lengths, st)
        call fails('"b"', MILLPOND_ERR_NOT_FOUND)
        call millpond_step_close(step)
    end subroutine

    subroutine arguments()
        type(millpond_store) :: other
        real :: not_a_step
        call millpond_open('out', other, 'memroy=1G', st)
        call fails('memory')
        call millpond_open('absent', other, 'mode=r', st)
        call fails('absent', MILLPOND_ERR_NOT_FOUND)
        call millpond_put(w, '   ', a, status=st)
        call fails('empty')
        call millpond_sub(w, 'part', sub, status=st)
        call fails('either `ranks` or `count`')
        call millpond_sub(w, 'part', sub, [0], 1, status=st)
        call fails('either `ranks` or `count`')
        call millpond_wait(w, timeout=-1, status=st)
        call fails('`timeout`')
        call millpond_wait(w, timeout='1s', status=st)
        call fails('`timeout`')
        call millpond_wait(w, until=9, status=st)
        call fails('`until`')
        call complete(w)
        call millpond_write(stream, 1.0, w, st)
        call fails('`step` must be an integer')
        call millpond_write(stream, -1, w, st)
        call fails('negative')
        call millpond_resume(stream, not_a_step, st)
        call fails('`step` must be an integer')
        call millpond_step_open(stream, 7, step, st)
        call fails('7', MILLPOND_ERR_NOT_FOUND)
    end subroutine

    subroutine closed_handles()
        type(millpond_stream) :: never_opened
        type(millpond_text), allocatable :: names(:)
        integer, target :: x(2), n
        call millpond_protect_append(never_opened, 'x', x, n, st)
        call fails('`stream`')
        call millpond_protect_append(stream, 'x', x, n)
        call millpond_commit(w)
        call millpond_close(store)
        call millpond_put_protected(w, st)
        call fails('not open')
        call millpond_checkpoint(stream, 1, st)
        call fails('`stream`')
        call millpond_streams(store, names, st)
        call fails('`store`')
        call check(size(names) == 0, 'no names after a failure')
        call millpond_writer_close(w)
        call millpond_writer_close(w)
        call millpond_put(w, 'a', a, status=st)
        call fails('`writer`')
        call millpond_read(step, 'a', a, status=st)
        call fails('`step`')
    end subroutine
end program
