! The calls that take a value or a file's data, for one element type; see value_types.inc. A table's come for
! three kinds of key, each with its body in the file of its name.
private
public :: millpond_table_put, millpond_table_get, millpond_table_put_many, millpond_table_get_many, &
          millpond_record_value, millpond_file_pwrite, millpond_file_append, millpond_file_pread

interface millpond_table_put
    module procedure put, put32, put64
end interface
interface millpond_table_get
    module procedure get, get32, get64
end interface
interface millpond_table_put_many
    module procedure put_many, put_many32, put_many64
end interface
interface millpond_table_get_many
    module procedure get_many, get_many32, get_many64
end interface
interface millpond_record_value
    module procedure record_value
end interface
interface millpond_file_pwrite
    module procedure file_pwrite
end interface
interface millpond_file_append
    module procedure file_append
end interface
interface millpond_file_pread
    module procedure file_pread
end interface

contains

subroutine put(table, key, x, index, expect, absent, status)
    class(*), intent(in) :: key
    include 'table_put.inc'
end subroutine

subroutine put32(table, key, x, index, expect, absent, status)
    integer(int32), intent(in) :: key(:)
    include 'table_put.inc'
end subroutine

subroutine put64(table, key, x, index, expect, absent, status)
    integer(int64), intent(in) :: key(:)
    include 'table_put.inc'
end subroutine

subroutine get(table, key, x, found, bytes, status)
    class(*), intent(in) :: key
    include 'table_get.inc'
end subroutine

subroutine get32(table, key, x, found, bytes, status)
    integer(int32), intent(in) :: key(:)
    include 'table_get.inc'
end subroutine

subroutine get64(table, key, x, found, bytes, status)
    integer(int64), intent(in) :: key(:)
    include 'table_get.inc'
end subroutine

subroutine put_many(table, keys, x, index, bytes, status)
    class(*), intent(in) :: keys
    include 'table_put_many.inc'
end subroutine

subroutine put_many32(table, keys, x, index, bytes, status)
    integer(int32), intent(in) :: keys(:)
    include 'table_put_many.inc'
end subroutine

subroutine put_many64(table, keys, x, index, bytes, status)
    integer(int64), intent(in) :: keys(:)
    include 'table_put_many.inc'
end subroutine

subroutine get_many(table, keys, x, found, bytes, status)
    class(*), intent(in) :: keys
    include 'table_get_many.inc'
end subroutine

subroutine get_many32(table, keys, x, found, bytes, status)
    integer(int32), intent(in) :: keys(:)
    include 'table_get_many.inc'
end subroutine

subroutine get_many64(table, keys, x, found, bytes, status)
    integer(int64), intent(in) :: keys(:)
    include 'table_get_many.inc'
end subroutine

subroutine record_value(record, x, bytes, status)
    type(millpond_record), intent(in) :: record
    dimension :: x(..)
    contiguous :: x
    target :: x
    intent(inout) :: x
    integer(int64), intent(out), optional :: bytes
    integer, intent(out), optional :: status
    call read_value(record, memory_of(x), bytes, status)
end subroutine

subroutine file_pwrite(file, x, offset, status)
    type(millpond_file), intent(in) :: file
    dimension :: x(..)
    contiguous :: x
    target :: x
    intent(in) :: x
    class(*), intent(in) :: offset
    integer, intent(out), optional :: status
    call write_file(file, memory_of(x), status, offset)
end subroutine

subroutine file_append(file, x, status)
    type(millpond_file), intent(in) :: file
    dimension :: x(..)
    contiguous :: x
    target :: x
    intent(in) :: x
    integer, intent(out), optional :: status
    call write_file(file, memory_of(x), status)
end subroutine

subroutine file_pread(file, x, offset, bytes, status)
    type(millpond_file), intent(in) :: file
    dimension :: x(..)
    contiguous :: x
    target :: x
    intent(inout) :: x
    class(*), intent(in) :: offset
    integer(int64), intent(out), optional :: bytes
    integer, intent(out), optional :: status
    call read_file(file, memory_of(x), offset, bytes, status)
end subroutine

! `x` is contiguous in the caller too, so the address lasts as long as that call.
type(value_memory) function memory_of(x) result(memory)
    dimension :: x(..)
    target :: x
    intent(in) :: x
    memory%is_text = IS_TEXT
    memory%bytes = size(x, kind=int64)*(storage_size(x, int64)/8)
    if (rank(x) > 0) memory%last_length = size(x, rank(x), int64)
    if (memory%bytes > 0) memory%address = c_loc(x)
end function
