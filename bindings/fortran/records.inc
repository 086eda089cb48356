! Records and their keys, and the scans and statistics that give them.
module millpond_m_records
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_keys
    implicit none
    private
    public :: millpond_scan_next, millpond_scan_close, millpond_record_key, millpond_record_index_key, &
              millpond_record_size, millpond_record_close, millpond_table_stats, millpond_stats_range, &
              millpond_stats_close, fetch_array

    interface millpond_record_key
        module procedure record_key
    end interface
    interface millpond_record_index_key
        module procedure record_index_key
    end interface

contains

    subroutine millpond_scan_next(scan, record, found, status)
        type(millpond_scan), intent(in) :: scan
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_scan_next(scan%handle, record%handle), status)
        found = c_associated(record%handle)
    end subroutine

    subroutine millpond_scan_close(scan, status)
        type(millpond_scan), intent(inout) :: scan
        integer, intent(out), optional :: status
        call settle(c_scan_close(scan%handle), status)
        scan = millpond_scan()
    end subroutine

    subroutine record_key(record, key, field, status)
        type(millpond_record), intent(in) :: record
        class(*), intent(inout) :: key
        integer, intent(in), optional :: field
        integer, intent(out), optional :: status
        call fetch_scalar(c_record_key, record, key, field, status)
    end subroutine

    subroutine record_index_key(record, key, field, status)
        type(millpond_record), intent(in) :: record
        class(*), intent(inout) :: key
        integer, intent(in), optional :: field
        integer, intent(out), optional :: status
        call fetch_scalar(c_record_index_key, record, key, field, status)
    end subroutine

    ! The key, or one field of it, as C lays it out in `room` bytes. After a failure there are none.
    subroutine fetch(how, record, layout, room, bytes, field, code)
        procedure(c_record_key) :: how
        type(millpond_record), intent(in) :: record
        character(*), intent(in) :: layout
        integer, intent(in) :: room
        integer(int8), allocatable, intent(out) :: bytes(:)
        integer, intent(in), optional :: field
        integer, intent(inout) :: code
        integer(int8), target :: image(max(1, room))
        character(:), allocatable :: text
        text = c_text(layout)
        if (present(field)) then
            if (field < 1) call refuse(code, '`field` counts from 1')
            text = trim(decimal(field - 1_int64))//':'//text
        end if
        image = 0
        if (code == MILLPOND_OK) code = how(record%handle, text, c_loc(image))
        allocate (bytes, source=image(:merge(room, 0, code == MILLPOND_OK)))
    end subroutine

    ! The same for text or bytes of any length.
    subroutine fetch_string(how, record, room, bytes, field, code)
        procedure(c_record_key) :: how
        type(millpond_record), intent(in) :: record
        integer, intent(in) :: room
        integer(int8), allocatable, intent(out) :: bytes(:)
        integer, intent(in), optional :: field
        integer, intent(inout) :: code
        integer(int8), pointer :: stored(:)
        type(c_bytes) :: string
        call fetch(how, record, 'bytes', int(c_sizeof(string)), bytes, field, code)
        if (code == MILLPOND_OK) string = transfer(bytes, string)
        if (string%bytes > room) call refuse(code, 'the key has '//trim(decimal(string%bytes))// &
                                             ' bytes, and there is room for '//decimal(int(room, int64)))
        bytes = [integer(int8) ::]
        if (code /= MILLPOND_OK .or. string%bytes == 0) return
        call c_f_pointer(string%address, stored, [string%bytes])
        bytes = stored
    end subroutine

    subroutine fetch_scalar(how, record, key, field, status)
        procedure(c_record_key) :: how
        type(millpond_record), intent(in) :: record
        class(*), intent(inout) :: key
        integer, intent(in), optional :: field
        integer, intent(out), optional :: status
        integer(int8), allocatable :: bytes(:)
        integer :: code
        code = MILLPOND_OK
        select type (key)
        type is (integer(int32)); if (fetched('int32', storage_size(key))) key = transfer(bytes, key)
        type is (integer(int64)); if (fetched('int64', storage_size(key))) key = transfer(bytes, key)
        type is (real(real32)); if (fetched('float32', storage_size(key))) key = transfer(bytes, key)
        type is (real(real64)); if (fetched('float64', storage_size(key))) key = transfer(bytes, key)
        type is (character(*))
            ! The first of these fails unless the key is text.
            call fetch(how, record, 'str', storage_size(c_null_ptr)/8, bytes, field, code)
            call fetch_string(how, record, len(key), bytes, field, code)
            if (code == MILLPOND_OK) call spell(bytes, key)
        class default
            ! Apart, since the two kinds may be one.
            select type (key)
            type is (real(LONG_DOUBLE))
                if (fetched('long double', storage_size(key))) key = transfer(bytes, key)
            class default
                select type (key)
                type is (real(QUAD)); if (fetched('float128', storage_size(key))) key = transfer(bytes, key)
                class default; call refuse(code, '`key` must be an integer of 32 or 64 bits, a real or text')
                end select
            end select
        end select
        call settle(code, status)
    contains
        logical function fetched(layout, bits)
            character(*), intent(in) :: layout
            integer, intent(in) :: bits
            call fetch(how, record, layout, bits/8, bytes, field, code)
            fetched = code == MILLPOND_OK
        end function
    end subroutine

    subroutine spell(bytes, text)
        integer(int8), intent(in) :: bytes(:)
        character(*), intent(out) :: text
        text = transfer(bytes, repeat(' ', size(bytes)))
    end subroutine

    ! A tuple of `count` fields, or a string of that many bytes, or of fewer if `length` is there to say so.
    subroutine fetch_array(how, record, element, count, element_bytes, bytes, field, length, status)
        procedure(c_record_key) :: how
        type(millpond_record), intent(in) :: record
        character(*), intent(in) :: element
        integer, intent(in) :: count, element_bytes
        integer(int8), allocatable, intent(out) :: bytes(:)
        integer, intent(in), optional :: field
        integer, intent(out), optional :: length, status
        integer :: code
        code = MILLPOND_OK
        if (element /= 'bytes') then
            call fetch(how, record, '('//repeat(element//',', max(0, count - 1))//element//')', &
                       max(1, count)*element_bytes, bytes, field, code)
            if (count == 0) call refuse(code, '`key` has no elements')
        else
            call fetch_string(how, record, count, bytes, field, code)
            if (size(bytes) /= count .and. .not. present(length)) &
                call refuse(code, 'the key has '//trim(decimal(size(bytes, kind=int64)))// &
                            ' bytes, which is fewer than the array; give `length`')
        end if
        if (code /= MILLPOND_OK) bytes = [integer(int8) ::]
        if (present(length)) length = size(bytes)/element_bytes
        call settle(code, status)
    end subroutine

    subroutine millpond_record_size(record, bytes, status)
        type(millpond_record), intent(in) :: record
        integer(int64), intent(out) :: bytes
        integer, intent(out), optional :: status
        bytes = 0
        call settle(c_record_value(record%handle, c_null_ptr, 0_int64, bytes), status)
    end subroutine

    subroutine millpond_record_close(record, status)
        type(millpond_record), intent(inout) :: record
        integer, intent(out), optional :: status
        call settle(c_record_close(record%handle), status)
        record = millpond_record()
    end subroutine

    subroutine millpond_table_stats(table, stats, ranges, status)
        type(millpond_table), intent(in) :: table
        type(millpond_stats), intent(out) :: stats
        integer, intent(out) :: ranges
        integer, intent(out), optional :: status
        integer(int64) :: count
        call settle(c_table_stats(table%handle, stats%handle, count), status)
        ranges = int(count)
    end subroutine

    subroutine millpond_stats_range(stats, range, count, min, max, server, status)
        type(millpond_stats), intent(in) :: stats
        integer, intent(in) :: range
        integer(int64), intent(out) :: count
        type(millpond_record), intent(out), optional :: min, max
        character(:), allocatable, intent(out), optional :: server
        integer, intent(out), optional :: status
        type(millpond_record) :: lowest, highest
        character(:), allocatable :: id
        type(c_ptr) :: text
        count = 0
        call settle(c_stats_range(stats%handle, range - 1_int64, text, count, lowest%handle, &
                                  highest%handle), status)
        call adopt_text(text, id)
        if (present(server)) server = id
        if (present(min)) min = lowest
        if (present(max)) max = highest
        if (.not. present(min)) call millpond_record_close(lowest)
        if (.not. present(max)) call millpond_record_close(highest)
    end subroutine

    subroutine millpond_stats_close(stats, status)
        type(millpond_stats), intent(inout) :: stats
        integer, intent(out), optional :: status
        call settle(c_stats_close(stats%handle), status)
        stats = millpond_stats()
    end subroutine
end module
