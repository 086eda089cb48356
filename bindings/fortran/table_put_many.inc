! The body of millpond_table_put_many, for each type of key and of value.
type(millpond_table), intent(in) :: table
dimension :: x(..)
contiguous :: x
target :: x
intent(in) :: x
type(millpond_index_key), intent(in), optional :: index
integer(int64), intent(in), optional :: bytes(:)
integer, intent(out), optional :: status
call put_values(table, millpond_key(keys), memory_of(x), index, bytes, status)
