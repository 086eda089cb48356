! The body of millpond_table_get_many, for each type of key and of value.
type(millpond_table), intent(in) :: table
dimension :: x(..)
contiguous :: x
target :: x
intent(inout) :: x
logical, intent(out) :: found(:)
integer(int64), intent(out), optional :: bytes(:)
integer, intent(out), optional :: status
call get_values(table, millpond_key(keys), memory_of(x), found, bytes, status)
