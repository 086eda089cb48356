! Statuses, text, numbers and lists, on their way to and from C.
!
! A `code` argument is the status so far. A helper that takes one leaves an earlier failure in place.
! No function here has a result of deferred length, which gfortran keeps in a variable that threads share.
module millpond_m_arguments
    use, intrinsic :: iso_fortran_env, only: int8, int16, int32, int64, real32, real64
    use millpond_m_constants
    use millpond_m_library
    implicit none

    ! One entry of a list of names.
    type :: millpond_text
        character(:), allocatable :: text
    end type

contains

    function millpond_last_error() result(message)
        character(strlen(c_last_error())) :: message
        call copy_text(c_last_error(), message)
    end function

    integer(int64) function millpond_last_error_step()
        millpond_last_error_step = c_last_error_step()
    end function

    ! Fails as a call of the library would.
    subroutine millpond_fail(code, message, status)
        integer, intent(in) :: code
        character(*), intent(in) :: message
        integer, intent(out), optional :: status
        call settle(c_fail(code, c_text(message)), status)
    end subroutine

    ! Every public subroutine ends in this.
    subroutine settle(code, status)
        integer, intent(in) :: code
        integer, intent(out), optional :: status
        character(:), allocatable :: message
        if (present(status)) then
            status = code
        else if (code /= MILLPOND_OK) then
            message = 'millpond: '//millpond_last_error()
            error stop message
        end if
    end subroutine

    subroutine refuse(code, message)
        integer, intent(inout) :: code
        character(*), intent(in) :: message
        if (code == MILLPOND_OK) code = c_fail(MILLPOND_ERR_INVALID, c_text(message))
    end subroutine

    pure function c_text(text)
        character(*), intent(in) :: text
        character(len_trim(text) + 1, c_char) :: c_text
        c_text = trim(text)//c_null_char
    end function

    subroutine options_text(options, text)
        character(*), intent(in), optional :: options
        character(:), allocatable, intent(out) :: text
        text = c_null_char
        if (present(options)) text = c_text(options)
    end subroutine

    ! For messages; to be trimmed.
    pure function listed(numbers)
        integer(int64), intent(in) :: numbers(:)
        character(22*size(numbers) + 2) :: listed
        write (listed, '("[", *(i0, :, ", "))') numbers
        listed = trim(listed)//']'
    end function

    pure function decimal(number)
        integer(int64), intent(in) :: number
        character(20) :: decimal
        write (decimal, '(i0)') number
    end function

    ! An integer of any kind.
    subroutine take_integer(given, what, number, code)
        class(*), intent(in) :: given
        character(*), intent(in) :: what
        integer(int64), intent(out) :: number
        integer, intent(inout) :: code
        select type (given)
        type is (integer(int8)); number = given
        type is (integer(int16)); number = given
        type is (integer(int32)); number = given
        type is (integer(int64)); number = given
        class default
            number = 0
            call refuse(code, '`'//what//'` must be an integer')
        end select
    end subroutine

    subroutine give_integer(number, what, place, code)
        integer(int64), intent(in) :: number
        character(*), intent(in) :: what
        class(*), intent(inout) :: place
        integer, intent(inout) :: code
        select type (place)
        type is (integer(int64))
            place = number
        type is (integer(int32))
            if (number >= -huge(place) - 1_int64 .and. number <= huge(place)) then
                place = int(number, int32)
            else
                call refuse(code, '`'//what//'` is '//trim(decimal(number))//', which needs integer(int64)')
            end if
        class default
            call refuse(code, '`'//what//'` must be an integer of 32 or 64 bits')
        end select
    end subroutine

    ! Seconds as any real or integer. An absent timeout sets no limit of its own.
    subroutine take_timeout(timeout, seconds, code)
        class(*), intent(in), optional :: timeout
        real(real64), intent(out) :: seconds
        integer, intent(inout) :: code
        seconds = -1
        if (.not. present(timeout)) return
        select type (timeout)
        type is (real(real32)); seconds = timeout
        type is (real(real64)); seconds = timeout
        type is (integer(int32)); seconds = timeout
        type is (integer(int64)); seconds = real(timeout, real64)
        end select
        if (.not. seconds >= 0) call refuse(code, '`timeout` must be a number of seconds, 0 or more')
    end subroutine

    integer function wait_target(until)
        integer, intent(in), optional :: until
        wait_target = MILLPOND_COMMITTED
        if (present(until)) wait_target = until
    end function

    subroutine copy_text(address, text)
        type(c_ptr), intent(in) :: address
        character(*), intent(out) :: text
        character(kind=c_char), pointer :: letters(:)
        integer :: i
        call c_f_pointer(address, letters, [len(text)])
        do i = 1, len(text)
            text(i:i) = letters(i)
        end do
    end subroutine

    ! These three free what the library allocated. After a failure that is NULL, and the result is empty.

    subroutine adopt_text(address, text)
        type(c_ptr), intent(in) :: address
        character(:), allocatable, intent(out) :: text
        text = ''
        if (.not. c_associated(address)) return
        text = repeat(' ', strlen(address))
        call copy_text(address, text)
        call release(address)
    end subroutine

    subroutine adopt_names(address, count, names)
        type(c_ptr), intent(in) :: address
        integer(int64), intent(in) :: count
        type(millpond_text), allocatable, intent(out) :: names(:)
        type(c_ptr), pointer :: table(:)
        integer(int64) :: i
        allocate (names(count))
        if (.not. c_associated(address)) return
        call c_f_pointer(address, table, [count])
        do i = 1, count
            names(i)%text = repeat(' ', strlen(table(i)))
            call copy_text(table(i), names(i)%text)
        end do
        call release(address)
    end subroutine

    subroutine adopt_numbers(address, count, numbers)
        type(c_ptr), intent(in) :: address
        integer(int64), intent(in) :: count
        integer(int64), allocatable, intent(out) :: numbers(:)
        integer(int64), pointer :: table(:)
        allocate (numbers(count))
        if (.not. c_associated(address)) return
        call c_f_pointer(address, table, [count])
        numbers(:) = table
        call release(address)
    end subroutine
end module
