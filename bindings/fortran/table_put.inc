! The body of millpond_table_put, for each type of key and of value.
type(millpond_table), intent(in) :: table
dimension :: x(..), expect(..)
contiguous :: x, expect
target :: x, expect
intent(in) :: x, expect
optional :: expect
type(millpond_index_key), intent(in), optional :: index
logical, intent(in), optional :: absent
integer, intent(out), optional :: status
if (present(expect)) then
    call put_value(table, millpond_key(key), memory_of(x), index, absent, status, memory_of(expect))
else
    call put_value(table, millpond_key(key), memory_of(x), index, absent, status)
end if
