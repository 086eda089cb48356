! Putting and getting a table's values, once they are bytes and their type no longer matters.
! It passes on what it uses, so that the modules for each type need only this one.
module millpond_m_values
    use millpond_m_key_calls
    use millpond_m_int32_keys, only: millpond_key
    use millpond_m_int64_keys, only: millpond_key
    implicit none

    integer(int64), parameter :: ABSENT_BYTES = -1
    character(*), parameter :: ASSUMED_SIZE = 'give a section of an assumed-size array'

    ! A contiguous array or a scalar.
    type :: value_memory
        type(c_ptr) :: address = c_null_ptr
        integer(int64) :: bytes = 0, last_length = 1
        logical :: is_text = .false.
    end type

contains

    subroutine put_value(table, key, memory, index, absent, status, expect)
        type(millpond_table), intent(in) :: table
        type(millpond_key), intent(in) :: key
        type(value_memory), intent(in) :: memory
        type(millpond_index_key), intent(in), optional :: index
        logical, intent(in), optional :: absent
        integer, intent(out), optional :: status
        type(value_memory), intent(in), optional :: expect
        type(key_text), allocatable, target :: texts(:)
        type(c_index_key), allocatable :: list(:)
        type(c_bytes), allocatable :: expected
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_key(key, 'key', own, code)
        call take_index_keys(index, texts, list, code)
        if (memory%bytes < 0) call refuse(code, ASSUMED_SIZE)
        if (present(expect)) then
            if (expect%bytes < 0) call refuse(code, ASSUMED_SIZE)
            expected = c_bytes(expect%address, expect%bytes)
        end if
        if (present(absent)) then
            if (absent .and. present(expect)) call refuse(code, 'give `expect` or `absent`, not both')
            if (absent) expected = c_bytes(c_null_ptr, ABSENT_BYTES)
        end if
        if (code == MILLPOND_OK) code = &
            c_table_put_with(table%handle, own%layout, own%bytes, memory%address, memory%bytes, &
                             size(list, kind=int64), list, expected)
        call settle(code, status)
    end subroutine

    subroutine put_values(table, keys, memory, index, bytes, status)
        type(millpond_table), intent(in) :: table
        type(millpond_key), intent(in) :: keys
        type(value_memory), intent(in) :: memory
        type(millpond_index_key), intent(in), optional :: index
        integer(int64), intent(in), optional :: bytes(:)
        integer, intent(out), optional :: status
        type(key_text), allocatable, target :: texts(:)
        type(c_index_key), allocatable :: list(:)
        integer(int64), allocatable :: sizes(:)
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_keys(keys, 'keys', own, code)
        call take_index_keys(index, texts, list, code, own%count)
        if (present(bytes)) then
            allocate (sizes(size(bytes)))
            sizes(:) = bytes
            call check_length(own%count, size(sizes, kind=int64), '`bytes`', code)
            if (any(sizes < 0 .or. sizes > memory%bytes)) call refuse(code, '`bytes` does not fit `x`')
            if (code == MILLPOND_OK) then
                if (sum(sizes) > memory%bytes) call refuse(code, '`bytes` adds up to more than `x`')
            end if
        else
            call check_length(own%count, memory%last_length, 'the last axis of `x`', code)
        end if
        if (memory%bytes < 0) call refuse(code, ASSUMED_SIZE)
        if (code == MILLPOND_OK) code = &
            c_table_put_many(table%handle, own%count, own%layout, own%bytes, memory%address, &
                             merge(0_int64, memory%bytes/max(1_int64, own%count), present(bytes)), sizes, &
                             size(list, kind=int64), list)
        call settle(code, status)
    end subroutine

    subroutine get_value(table, key, memory, found, bytes, status)
        type(millpond_table), intent(in) :: table
        type(millpond_key), intent(in) :: key
        type(value_memory), intent(in) :: memory
        logical, intent(out) :: found
        integer(int64), intent(out), optional :: bytes
        integer, intent(out), optional :: status
        type(millpond_record) :: record
        integer :: code
        if (present(bytes)) bytes = ABSENT_BYTES
        call millpond_table_find(table, key, record, found, code)
        if (found) call read_value(record, memory, bytes, code)
        call millpond_record_close(record)
        call settle(code, status)
    end subroutine

    subroutine read_value(record, memory, bytes, status)
        type(millpond_record), intent(in) :: record
        type(value_memory), intent(in) :: memory
        integer(int64), intent(out), optional :: bytes
        integer, intent(out), optional :: status
        integer(int8), pointer :: place(:)
        integer(int64) :: stored
        integer :: code
        call millpond_record_size(record, stored, code)
        if (present(bytes)) bytes = stored
        call check_fit(stored, memory%bytes, memory%is_text .or. present(bytes), code)
        if (code == MILLPOND_OK) code = c_record_value(record%handle, memory%address, memory%bytes, stored)
        if (code == MILLPOND_OK .and. memory%is_text .and. memory%bytes > 0) then
            call c_f_pointer(memory%address, place, [memory%bytes])
            place(stored + 1:) = ichar(' ', int8)
        end if
        call settle(code, status)
    end subroutine

    subroutine get_values(table, keys, memory, found, bytes, status)
        type(millpond_table), intent(in) :: table
        type(millpond_key), intent(in) :: keys
        type(value_memory), intent(in) :: memory
        logical, intent(out) :: found(:)
        integer(int64), intent(out), optional :: bytes(:)
        integer, intent(out), optional :: status
        ! The values wait here until all are known to fit.
        integer(int8), allocatable, target :: fetched(:)
        integer(int8), pointer :: place(:, :)
        integer(int64), allocatable :: sizes(:)
        integer(int64) :: room, i
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        found = .false.
        call take_keys(keys, 'keys', own, code)
        call check_length(own%count, memory%last_length, 'the last axis of `x`', code)
        call check_length(own%count, size(found, kind=int64), '`found`', code)
        if (present(bytes)) call check_length(own%count, size(bytes, kind=int64), '`bytes`', code)
        if (code /= MILLPOND_OK) then
            call settle(code, status)
            return
        end if

        room = memory%bytes/max(1_int64, own%count)
        allocate (fetched(memory%bytes + 1))
        allocate (sizes(own%count), source=ABSENT_BYTES)
        code = c_table_get_many(table%handle, own%count, own%layout, own%bytes, c_loc(fetched), room, sizes)
        found = sizes /= ABSENT_BYTES
        if (present(bytes)) bytes = sizes
        do i = 1, own%count
            if (found(i)) call check_fit(sizes(i), room, memory%is_text .or. present(bytes), code)
        end do
        if (code == MILLPOND_OK .and. room > 0) then
            call c_f_pointer(memory%address, place, [room, own%count])
            do i = 1, own%count
                if (.not. found(i)) cycle
                place(:sizes(i), i) = fetched((i - 1)*room + 1:(i - 1)*room + sizes(i))
                if (memory%is_text) place(sizes(i) + 1:, i) = ichar(' ', int8)
            end do
        end if
        call settle(code, status)
    end subroutine

    subroutine check_length(keys, length, what, code)
        integer(int64), intent(in) :: keys, length
        character(*), intent(in) :: what
        integer, intent(inout) :: code
        if (length /= keys) call refuse(code, 'there are '//trim(decimal(keys))//' keys, and '//what// &
                                        ' has the length '//decimal(length))
    end subroutine

    subroutine check_fit(stored, room, may_be_shorter, code)
        integer(int64), intent(in) :: stored, room
        logical, intent(in) :: may_be_shorter
        integer, intent(inout) :: code
        if (room < 0) then
            call refuse(code, ASSUMED_SIZE)
        else if (stored > room) then
            call refuse(code, 'a value has '//trim(decimal(stored))//' bytes, and there is room for '// &
                        decimal(room))
        else if (stored < room .and. .not. may_be_shorter) then
            call refuse(code, 'a value has '//trim(decimal(stored))//' bytes, not '//trim(decimal(room))// &
                        '; give `bytes` to read a shorter one')
        end if
    end subroutine
end module
