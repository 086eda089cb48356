! What the test programs share.
module checks
    use, intrinsic :: iso_c_binding, only: c_bool
    use, intrinsic :: iso_fortran_env, only: int8, int16, int32, int64, real32, real64
    use millpond
    implicit none

    ! The status for `fails` to look at.
    integer :: st

contains

    function scenario()
        character(64) :: scenario
        call get_command_argument(1, scenario)
    end function

    subroutine check(holds, what)
        logical, intent(in) :: holds
        character(*), intent(in) :: what
        if (.not. holds) error stop 'not true: '//what
    end subroutine

    subroutine fails(words, code)
        character(*), intent(in) :: words
        integer, intent(in), optional :: code
        integer :: expected
        expected = MILLPOND_ERR_INVALID
        if (present(code)) expected = code
        call check(st /= MILLPOND_OK, 'a failure with "'//words//'"')
        call check(index(millpond_last_error(), words) > 0, '"'//words//'" in: '//millpond_last_error())
        call check(st == expected, 'the status of: '//millpond_last_error())
        st = MILLPOND_OK
    end subroutine

    pure function i8(numbers)
        integer, intent(in) :: numbers(:)
        integer(int64) :: i8(size(numbers))
        i8 = numbers
    end function

    pure logical function same(numbers, expected)
        integer(int64), intent(in) :: numbers(:)
        integer, intent(in) :: expected(:)
        same = size(numbers) == size(expected)
        if (same) same = all(numbers == expected)
    end function

    ! `expected` has a bar after each name, so that a trailing blank shows.
    pure logical function named(names, expected)
        type(millpond_text), intent(in) :: names(:)
        character(*), intent(in) :: expected
        character(:), allocatable :: joined
        integer :: i
        joined = ''
        do i = 1, size(names)
            joined = joined//names(i)%text//'|'
        end do
        named = joined == expected
    end function

    logical function has_steps(stream, expected)
        type(millpond_stream), intent(in) :: stream
        integer, intent(in) :: expected(:)
        integer(int64), allocatable :: numbers(:)
        call millpond_steps(stream, numbers)
        has_steps = same(numbers, expected)
    end function

    subroutine open_stream(store, stream, options)
        type(millpond_store), intent(out) :: store
        type(millpond_stream), intent(out) :: stream
        character(*), intent(in), optional :: options
        call millpond_open('out', store, options)
        call millpond_stream_open(store, 's', stream)
    end subroutine

    subroutine complete(writer)
        type(millpond_writer), intent(inout) :: writer
        call millpond_commit(writer)
        call millpond_wait(writer)
        call millpond_writer_close(writer)
    end subroutine

    integer function value_of(stream, number, name)
        type(millpond_stream), intent(in) :: stream
        integer, intent(in) :: number
        character(*), intent(in) :: name
        type(millpond_step) :: step
        value_of = 0
        call millpond_step_open(stream, number, step)
        call millpond_read(step, name, value_of)
        call millpond_step_close(step)
    end function
end module
