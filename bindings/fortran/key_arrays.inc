! The calls that take an array as a key or as a list of keys, for one element type; see key_types.inc.
private
public :: millpond_key, millpond_index_key, millpond_table_open_split, millpond_table_delete, &
          millpond_table_delete_many, millpond_table_find, millpond_table_next, millpond_table_prev, &
          millpond_table_floor, millpond_table_scan, millpond_index_add, millpond_index_add_many, &
          millpond_index_scan, millpond_index_box, millpond_record_key, millpond_record_index_key

interface millpond_key
    module procedure from_list, from_columns
end interface
interface millpond_index_key
    module procedure index_from_list, index_from_columns
end interface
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
interface millpond_record_key
    module procedure record_key
end interface
interface millpond_record_index_key
    module procedure record_index_key
end interface

contains

type(millpond_key) function from_list(keys)
    dimension :: keys(:)
    intent(in) :: keys
    from_list = key_of_array(FIELD_TYPE, storage_size(keys)/8, shape(keys, int64), transfer(keys, [0_int8]))
end function

type(millpond_key) function from_columns(keys)
    dimension :: keys(:, :)
    intent(in) :: keys
    from_columns = key_of_array(FIELD_TYPE, storage_size(keys)/8, shape(keys, int64), &
                                transfer(keys, [0_int8]))
end function

type(millpond_index_key) function index_from_list(name, key)
    character(*), intent(in) :: name
    dimension :: key(:)
    intent(in) :: key
    index_from_list = millpond_index_key(name, from_list(key))
end function

type(millpond_index_key) function index_from_columns(name, key)
    character(*), intent(in) :: name
    dimension :: key(:, :)
    intent(in) :: key
    index_from_columns = millpond_index_key(name, from_columns(key))
end function

subroutine table_open_split(store, name, keys, table, options, status)
    type(millpond_store), intent(in) :: store
    character(*), intent(in) :: name
    dimension :: keys(:)
    intent(in) :: keys
    type(millpond_table), intent(out) :: table
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: status
    call millpond_table_open_split(store, name, from_list(keys), table, options, status)
end subroutine

subroutine table_delete(table, key, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    integer, intent(out), optional :: status
    call millpond_table_delete(table, from_list(key), status)
end subroutine

subroutine table_delete_many(table, keys, status)
    type(millpond_table), intent(in) :: table
    dimension :: keys(:)
    intent(in) :: keys
    integer, intent(out), optional :: status
    call millpond_table_delete_many(table, from_list(keys), status)
end subroutine

subroutine table_find(table, key, record, found, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    type(millpond_record), intent(out) :: record
    logical, intent(out) :: found
    integer, intent(out), optional :: status
    call millpond_table_find(table, from_list(key), record, found, status)
end subroutine

subroutine table_next(table, key, record, found, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    type(millpond_record), intent(out) :: record
    logical, intent(out) :: found
    integer, intent(out), optional :: status
    call millpond_table_next(table, from_list(key), record, found, status)
end subroutine

subroutine table_prev(table, key, record, found, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    type(millpond_record), intent(out) :: record
    logical, intent(out) :: found
    integer, intent(out), optional :: status
    call millpond_table_prev(table, from_list(key), record, found, status)
end subroutine

subroutine table_floor(table, key, record, found, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    type(millpond_record), intent(out) :: record
    logical, intent(out) :: found
    integer, intent(out), optional :: status
    call millpond_table_floor(table, from_list(key), record, found, status)
end subroutine

subroutine index_add(table, key, index, status)
    type(millpond_table), intent(in) :: table
    dimension :: key(:)
    intent(in) :: key
    type(millpond_index_key), intent(in) :: index
    integer, intent(out), optional :: status
    call millpond_index_add(table, from_list(key), index, status)
end subroutine

subroutine index_add_many(table, keys, index, status)
    type(millpond_table), intent(in) :: table
    dimension :: keys(:)
    intent(in) :: keys
    type(millpond_index_key), intent(in) :: index
    integer, intent(out), optional :: status
    call millpond_index_add_many(table, from_list(keys), index, status)
end subroutine

subroutine table_scan(table, scan, start, stop, options, status)
    type(millpond_table), intent(in) :: table
    type(millpond_scan), intent(out) :: scan
    dimension :: start(:), stop(:)
    intent(in) :: start, stop
    optional :: stop
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: status
    if (present(stop)) then
        call millpond_table_scan(table, scan, from_list(start), from_list(stop), options, status)
    else
        call millpond_table_scan(table, scan, from_list(start), options=options, status=status)
    end if
end subroutine

subroutine index_scan(table, name, scan, start, stop, options, status)
    type(millpond_table), intent(in) :: table
    character(*), intent(in) :: name
    type(millpond_scan), intent(out) :: scan
    dimension :: start(:), stop(:)
    intent(in) :: start, stop
    optional :: stop
    character(*), intent(in), optional :: options
    integer, intent(out), optional :: status
    if (present(stop)) then
        call millpond_index_scan(table, name, scan, from_list(start), from_list(stop), options, status)
    else
        call millpond_index_scan(table, name, scan, from_list(start), options=options, status=status)
    end if
end subroutine

subroutine index_box(table, name, scan, start, stop, status)
    type(millpond_table), intent(in) :: table
    character(*), intent(in) :: name
    type(millpond_scan), intent(out) :: scan
    dimension :: start(:), stop(:)
    intent(in) :: start, stop
    integer, intent(out), optional :: status
    call millpond_index_box(table, name, scan, from_list(start), from_list(stop), status)
end subroutine

subroutine record_key(record, key, field, length, status)
    type(millpond_record), intent(in) :: record
    dimension :: key(:)
    intent(inout) :: key
    integer, intent(in), optional :: field
    integer, intent(out), optional :: length, status
    integer(int8), allocatable :: bytes(:)
    call fetch_array(c_record_key, record, FIELD_TYPE, size(key), storage_size(key)/8, bytes, field, length, &
                     status)
    key(:size(bytes)/(storage_size(key)/8)) = transfer(bytes, key)
end subroutine

subroutine record_index_key(record, key, field, length, status)
    type(millpond_record), intent(in) :: record
    dimension :: key(:)
    intent(inout) :: key
    integer, intent(in), optional :: field
    integer, intent(out), optional :: length, status
    integer(int8), allocatable :: bytes(:)
    call fetch_array(c_record_index_key, record, FIELD_TYPE, size(key), storage_size(key)/8, bytes, field, &
                     length, status)
    key(:size(bytes)/(storage_size(key)/8)) = transfer(bytes, key)
end subroutine
