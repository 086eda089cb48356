! A table's secondary indexes. key_arrays.inc adds to the generic calls.
module millpond_m_indexes
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_keys
    implicit none
    private
    public :: millpond_table_add_index, millpond_table_indexes, millpond_index_info, millpond_index_add, &
              millpond_index_add_many, millpond_index_scan, millpond_index_box

    interface millpond_index_add
        module procedure index_add
    end interface
    interface millpond_index_add_many
        module procedure index_add_many
    end interface
    interface millpond_index_scan
        module procedure index_scan
    end interface
    interface millpond_index_box
        module procedure index_box
    end interface

contains

    subroutine millpond_table_add_index(table, name, type, options, status)
        type(millpond_table), intent(in) :: table
        character(*), intent(in) :: name, type
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_table_add_index(table%handle, c_text(name), c_text(type), text), status)
    end subroutine

    subroutine millpond_table_indexes(table, names, status)
        type(millpond_table), intent(in) :: table
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_table_indexes(table%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_index_info(table, name, type, unique, status)
        type(millpond_table), intent(in) :: table
        character(*), intent(in) :: name
        character(:), allocatable, intent(out) :: type
        logical, intent(out), optional :: unique
        integer, intent(out), optional :: status
        type(c_ptr) :: text
        integer(c_int) :: flag
        flag = 0
        call settle(c_index_info(table%handle, c_text(name), text, flag), status)
        call adopt_text(text, type)
        if (present(unique)) unique = flag /= 0
    end subroutine

    subroutine index_add(table, key, index, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_index_key), intent(in) :: index
        integer, intent(out), optional :: status
        type(key_text), allocatable, target :: texts(:)
        type(c_index_key), allocatable :: list(:)
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_key(key, 'key', own, code)
        call take_index_keys(index, texts, list, code)
        if (size(texts) /= 1) call refuse(code, '`index` must name one index')
        if (code == MILLPOND_OK) code = &
            c_index_add(table%handle, texts(1)%name, own%layout, own%bytes, texts(1)%layout, texts(1)%bytes)
        call settle(code, status)
    end subroutine

    subroutine index_add_many(table, keys, index, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: keys
        type(millpond_index_key), intent(in) :: index
        integer, intent(out), optional :: status
        type(key_text), allocatable, target :: texts(:)
        type(c_index_key), allocatable :: list(:)
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_keys(keys, 'keys', own, code)
        call take_index_keys(index, texts, list, code, own%count)
        if (size(texts) /= 1) call refuse(code, '`index` must name one index')
        if (code == MILLPOND_OK) code = c_index_add_many(table%handle, texts(1)%name, own%count, own%layout, &
                                                         own%bytes, texts(1)%layout, texts(1)%bytes)
        call settle(code, status)
    end subroutine

    subroutine index_scan(table, name, scan, start, stop, options, status)
        type(millpond_table), intent(in) :: table
        character(*), intent(in) :: name
        type(millpond_scan), intent(out) :: scan
        class(*), intent(in), optional :: start, stop
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        type(key_text) :: low, high
        integer :: code
        code = MILLPOND_OK
        call options_text(options, text)
        call take_key(start, 'start', low, code)
        call take_key(stop, 'stop', high, code)
        if (code == MILLPOND_OK) code = c_index_scan(table%handle, c_text(name), low%layout, low%bytes, &
                                                     high%layout, high%bytes, text, scan%handle)
        call settle(code, status)
    end subroutine

    subroutine index_box(table, name, scan, start, stop, status)
        type(millpond_table), intent(in) :: table
        character(*), intent(in) :: name
        type(millpond_scan), intent(out) :: scan
        class(*), intent(in) :: start, stop
        integer, intent(out), optional :: status
        type(key_text) :: low, high
        integer :: code
        code = MILLPOND_OK
        call take_key(start, 'start', low, code)
        call take_key(stop, 'stop', high, code)
        if (code == MILLPOND_OK) code = c_index_box(table%handle, c_text(name), low%layout, low%bytes, &
                                                    high%layout, high%bytes, scan%handle)
        call settle(code, status)
    end subroutine
end module
