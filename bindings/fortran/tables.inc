! Tables, and the calls on them that take no value. key_arrays.inc adds to the generic ones.
module millpond_m_tables
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_keys
    implicit none
    private
    public :: millpond_table_open, millpond_table_open_split, millpond_transaction_table, &
              millpond_table_close, millpond_tables, millpond_table_info, millpond_table_delete, &
              millpond_table_delete_many, millpond_table_find, millpond_table_first, millpond_table_last, &
              millpond_table_next, millpond_table_prev, millpond_table_floor, millpond_table_scan

    interface millpond_table_open_split
        module procedure table_open_split
    end interface
    interface millpond_table_delete
        module procedure table_delete
    end interface
    interface millpond_table_delete_many
        module procedure table_delete_many
    end interface
    interface millpond_table_find
        module procedure table_find
    end interface
    interface millpond_table_next
        module procedure table_next
    end interface
    interface millpond_table_prev
        module procedure table_prev
    end interface
    interface millpond_table_floor
        module procedure table_floor
    end interface
    interface millpond_table_scan
        module procedure table_scan
    end interface

contains

    subroutine millpond_table_open(store, name, table, options, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        type(millpond_table), intent(out) :: table
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_table_open(store%handle, c_text(name), text, table%handle), status)
    end subroutine

    subroutine table_open_split(store, name, keys, table, options, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        class(*), intent(in) :: keys
        type(millpond_table), intent(out) :: table
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        type(key_text) :: splits
        integer :: code
        code = MILLPOND_OK
        call options_text(options, text)
        call take_keys(keys, 'keys', splits, code)
        if (code == MILLPOND_OK) code = c_table_open_split(store%handle, c_text(name), text, splits%count, &
                                                           splits%layout, splits%bytes, table%handle)
        call settle(code, status)
    end subroutine

    subroutine millpond_transaction_table(transaction, table, transacted, status)
        type(millpond_transaction), intent(in) :: transaction
        type(millpond_table), intent(in) :: table
        type(millpond_table), intent(out) :: transacted
        integer, intent(out), optional :: status
        call settle(c_transaction_table(transaction%handle, table%handle, transacted%handle), status)
    end subroutine

    subroutine millpond_table_close(table, status)
        type(millpond_table), intent(inout) :: table
        integer, intent(out), optional :: status
        call settle(c_table_close(table%handle), status)
        table = millpond_table()
    end subroutine

    subroutine millpond_tables(store, names, status)
        type(millpond_store), intent(in) :: store
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_tables(store%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_table_info(table, type, status)
        type(millpond_table), intent(in) :: table
        character(:), allocatable, intent(out) :: type
        integer, intent(out), optional :: status
        type(c_ptr) :: text
        call settle(c_table_info(table%handle, text), status)
        call adopt_text(text, type)
    end subroutine

    subroutine table_delete(table, key, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        integer, intent(out), optional :: status
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_key(key, 'key', own, code)
        if (code == MILLPOND_OK) code = c_table_delete(table%handle, own%layout, own%bytes)
        call settle(code, status)
    end subroutine

    subroutine table_delete_many(table, keys, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: keys
        integer, intent(out), optional :: status
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_keys(keys, 'keys', own, code)
        if (code == MILLPOND_OK) code = c_table_delete_many(table%handle, own%count, own%layout, own%bytes)
        call settle(code, status)
    end subroutine

    subroutine millpond_table_first(table, record, found, status)
        type(millpond_table), intent(in) :: table
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_table_first(table%handle, record%handle), status)
        found = c_associated(record%handle)
    end subroutine

    subroutine millpond_table_last(table, record, found, status)
        type(millpond_table), intent(in) :: table
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_table_last(table%handle, record%handle), status)
        found = c_associated(record%handle)
    end subroutine

    subroutine table_find(table, key, record, found, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call seek(c_table_find, table, key, record, found, status)
    end subroutine

    subroutine table_next(table, key, record, found, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call seek(c_table_next, table, key, record, found, status)
    end subroutine

    subroutine table_prev(table, key, record, found, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call seek(c_table_prev, table, key, record, found, status)
    end subroutine

    subroutine table_floor(table, key, record, found, status)
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call seek(c_table_floor, table, key, record, found, status)
    end subroutine

    subroutine seek(how, table, key, record, found, status)
        procedure(c_table_find) :: how
        type(millpond_table), intent(in) :: table
        class(*), intent(in) :: key
        type(millpond_record), intent(out) :: record
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        type(key_text) :: own
        integer :: code
        code = MILLPOND_OK
        call take_key(key, 'key', own, code)
        if (code == MILLPOND_OK) code = how(table%handle, own%layout, own%bytes, record%handle)
        found = c_associated(record%handle)
        call settle(code, status)
    end subroutine

    subroutine table_scan(table, scan, start, stop, options, status)
        type(millpond_table), intent(in) :: table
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
        if (code == MILLPOND_OK) code = &
            c_table_scan(table%handle, low%layout, low%bytes, high%layout, high%bytes, text, scan%handle)
        call settle(code, status)
    end subroutine
end module
