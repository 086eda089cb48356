! Files in the store. The calls that take the data are in value_arrays.inc, and end in the last two here.
module millpond_m_files
    use millpond_m_values
    implicit none
    private
    public :: millpond_file_open, millpond_transaction_file, millpond_file_truncate, millpond_file_size, &
              millpond_file_sync, millpond_file_close, millpond_file_abandon, millpond_file_info, &
              millpond_files, millpond_rename_file, millpond_remove_file, write_file, read_file

contains

    subroutine millpond_file_open(store, name, mode, file, options, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name, mode
        type(millpond_file), intent(out) :: file
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_file_open(store%handle, c_text(name), c_text(mode), text, file%handle), status)
    end subroutine

    subroutine millpond_transaction_file(transaction, name, file, status)
        type(millpond_transaction), intent(in) :: transaction
        character(*), intent(in) :: name
        type(millpond_file), intent(out) :: file
        integer, intent(out), optional :: status
        call settle(c_transaction_file(transaction%handle, c_text(name), file%handle), status)
    end subroutine

    subroutine millpond_file_truncate(file, bytes, status)
        type(millpond_file), intent(in) :: file
        class(*), intent(in) :: bytes
        integer, intent(out), optional :: status
        integer(int64) :: length
        integer :: code
        code = MILLPOND_OK
        call take_integer(bytes, 'bytes', length, code)
        if (code == MILLPOND_OK) code = c_file_truncate(file%handle, length)
        call settle(code, status)
    end subroutine

    subroutine millpond_file_size(file, bytes, status)
        type(millpond_file), intent(in) :: file
        integer(int64), intent(out) :: bytes
        integer, intent(out), optional :: status
        bytes = 0
        call settle(c_file_size(file%handle, bytes), status)
    end subroutine

    subroutine millpond_file_sync(file, status)
        type(millpond_file), intent(in) :: file
        integer, intent(out), optional :: status
        call settle(c_file_sync(file%handle), status)
    end subroutine

    subroutine millpond_file_close(file, status)
        type(millpond_file), intent(inout) :: file
        integer, intent(out), optional :: status
        call settle(c_file_close(file%handle), status)
        file = millpond_file()
    end subroutine

    subroutine millpond_file_abandon(file, status)
        type(millpond_file), intent(inout) :: file
        integer, intent(out), optional :: status
        call settle(c_file_abandon(file%handle), status)
        file = millpond_file()
    end subroutine

    subroutine millpond_file_info(store, name, found, bytes, permissions, modified, buffered, writing, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        logical, intent(out) :: found
        integer(int64), intent(out), optional :: bytes
        integer, intent(out), optional :: permissions, status
        real(real64), intent(out), optional :: modified
        logical, intent(out), optional :: buffered, writing
        integer(int64) :: length
        integer(c_int) :: mode, is_buffered, is_written
        real(real64) :: seconds
        length = ABSENT_BYTES
        mode = 0
        seconds = 0
        is_buffered = 0
        is_written = 0
        call settle(c_file_info(store%handle, c_text(name), length, mode, seconds, is_buffered, is_written), &
                    status)
        found = length /= ABSENT_BYTES
        if (present(bytes)) bytes = length
        if (present(permissions)) permissions = mode
        if (present(modified)) modified = seconds
        if (present(buffered)) buffered = is_buffered /= 0
        if (present(writing)) writing = is_written /= 0
    end subroutine

    subroutine millpond_files(store, names, folder, status)
        type(millpond_store), intent(in) :: store
        type(millpond_text), allocatable, intent(out) :: names(:)
        character(*), intent(in), optional :: folder
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        type(c_ptr) :: list
        integer(int64) :: count
        call options_text(folder, text)
        call settle(c_files(store%handle, text, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_rename_file(store, from, to, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: from, to
        integer, intent(out), optional :: status
        call settle(c_rename_file(store%handle, c_text(from), c_text(to)), status)
    end subroutine

    subroutine millpond_remove_file(store, name, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        integer, intent(out), optional :: status
        call settle(c_remove_file(store%handle, c_text(name)), status)
    end subroutine

    ! With no offset it appends.
    subroutine write_file(file, memory, status, offset)
        type(millpond_file), intent(in) :: file
        type(value_memory), intent(in) :: memory
        integer, intent(out), optional :: status
        class(*), intent(in), optional :: offset
        integer(int64) :: first
        integer :: code
        code = MILLPOND_OK
        if (memory%bytes < 0) call refuse(code, ASSUMED_SIZE)
        if (present(offset)) then
            call take_integer(offset, 'offset', first, code)
            if (code == MILLPOND_OK) code = c_file_pwrite(file%handle, memory%address, memory%bytes, first)
        else if (code == MILLPOND_OK) then
            code = c_file_append(file%handle, memory%address, memory%bytes)
        end if
        call settle(code, status)
    end subroutine

    subroutine read_file(file, memory, offset, bytes, status)
        type(millpond_file), intent(in) :: file
        type(value_memory), intent(in) :: memory
        class(*), intent(in) :: offset
        integer(int64), intent(out), optional :: bytes
        integer, intent(out), optional :: status
        integer(int64) :: first
        integer :: code
        code = MILLPOND_OK
        if (present(bytes)) bytes = 0
        if (memory%bytes < 0) call refuse(code, ASSUMED_SIZE)
        call take_integer(offset, 'offset', first, code)
        if (code == MILLPOND_OK) code = c_file_pread(file%handle, memory%address, memory%bytes, first, bytes)
        call settle(code, status)
    end subroutine
end module
