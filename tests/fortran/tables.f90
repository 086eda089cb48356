! Each operation on a table, and its bad input.
program tables
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_table) :: t
    type(millpond_record) :: r
    type(millpond_scan) :: scan
    logical :: found

    call millpond_open('out', store)
    select case (scenario())
    case ('values'); call values()
    case ('many_values'); call many_values()
    case ('order'); call order()
    case ('indexes'); call indexes()
    case ('transactions'); call transactions()
    case ('mistakes'); call mistakes()
    end select
    call millpond_table_close(t)
    call millpond_table_close(t)
    call millpond_close(store)

contains

    ! The key of `r`, which it closes, or -1 if none was found.
    integer function taken()
        taken = -1
        if (found) call millpond_record_key(r, taken)
        call millpond_record_close(r)
    end function

    ! Closes `scan`.
    subroutine gives(keys, what)
        integer, intent(in) :: keys(:)
        character(*), intent(in) :: what
        integer :: i
        do i = 1, size(keys)
            call millpond_scan_next(scan, r, found)
            call check(taken() == keys(i), what)
        end do
        call millpond_scan_next(scan, r, found)
        call check(.not. found, 'the end of '//what)
        call millpond_scan_close(scan)
    end subroutine

    subroutine values()
        integer :: grid(2, 3), back(2, 3), i
        integer(int64) :: bytes
        integer(int16) :: short
        complex(real64) :: z(1, 1, 2)
        logical :: flags(2)
        character(8) :: text
        grid = reshape([(i, i=1, 6)], [2, 3])
        call millpond_table_open(store, 't', t, 'key=int64')
        call millpond_table_put(t, 1, grid)
        call millpond_table_get(t, 1_int64, back, found)
        call check(found .and. all(back == grid), 'an array')
        call millpond_table_put(t, 1, grid(2, 3:1:-1), expect=grid)
        call millpond_table_get(t, 1, back(1, :), found)
        call check(all(back(1, :) == [6, 4, 2]) .and. all(back(2, :) == grid(2, :)), 'sections')
        call millpond_table_put(t, 1, 0, expect=5, status=st)
        call fails('expected value', MILLPOND_ERR_CONFLICT)
        call millpond_table_put(t, 1, 0, absent=.true., status=st)
        call fails('exists', MILLPOND_ERR_CONFLICT)

        back = 0
        call millpond_table_get(t, 1, back(:, 1), found, status=st)
        call fails('a value has 12 bytes, and there is room for 8')
        call millpond_table_get(t, 1, back, found, status=st)
        call fails('a value has 12 bytes, not 24')
        call check(all(back == 0), 'nothing is written')
        call millpond_table_get(t, 1, back, found, bytes)
        call check(bytes == 12 .and. sum(back) == 12, 'a shorter value')

        call millpond_table_put(t, 2, [(1.0_real64, 2.0_real64), (3.0_real64, 4.0_real64)], absent=.true.)
        call millpond_table_get(t, 2, z, found)
        call check(nint(z(1, 1, 2)%im) == 4, 'complexes')
        call millpond_table_put(t, 2, [.false., .true.])
        call millpond_table_get(t, 2, flags, found)
        call check(all(flags .eqv. [.false., .true.]), 'logicals')
        call millpond_table_put(t, 2, -3_int16)
        call millpond_table_get(t, 2, short, found)
        call check(short == -3, 'a scalar')
        text = 'krypton'
        call millpond_table_put(t, 2, 'argon')
        call millpond_table_put(t, 2, text(2:3)//'e', expect='argon')
        call millpond_table_find(t, 2, r, found)
        call millpond_record_size(r, bytes)
        call millpond_record_value(r, text)
        call check(taken() == 2 .and. bytes == 3 .and. text == 'rye', 'text')

        call millpond_table_put(t, 2, grid(:, 1:0))
        call millpond_table_get(t, 2, text, found, bytes)
        call check(found .and. bytes == 0 .and. text == '', 'an empty value')
        call millpond_table_delete(t, 2)
        call millpond_table_get(t, 2, short, found)
        call check(.not. found .and. short == -3, 'an absent record')
    end subroutine

    subroutine many_values()
        type :: atom
            real(real64) :: energy
            integer :: id
            character(5) :: name
        end type
        type(atom) :: atoms(3), back(3)
        real :: x(2, 3), y(2, 3)
        integer(int64) :: bytes(3)
        logical :: there(3)
        atoms = [atom(3, 11, 'neon'), atom(1, 12, 'argon'), atom(2, 13, 'tin')]
        back = atom(0, 0, '?')
        call millpond_table_open(store, 't', t, 'key=int32 index.energy=float64 unique.name=str')
        call millpond_table_put_many(t, atoms%id, atoms%energy, &
                                     millpond_index_key('energy', atoms%energy)// &
                                     millpond_index_key('name', atoms%name))
        call millpond_table_get_many(t, [13, 14, 11], back%energy, there)
        call check(all(there .eqv. [.true., .false., .true.]), 'which are there')
        call check(all(nint(back%energy) == [2, 0, 3]) .and. all(back%id == 0), 'components')
        call millpond_index_scan(t, 'name', scan)
        call gives([12, 11, 13], 'an index of text')

        x = reshape([1, 2, 3, 4, 5, 6], [2, 3])
        call millpond_table_put_many(t, i8([1, 2, 3]), x)
        call millpond_table_get_many(t, millpond_key([3, 2, 1]), y, there)
        call check(all(nint(y(:, 3:1:-1) - x) == 0), 'columns')
        call millpond_table_put_many(t, [1, 2, 3], 'abbb', bytes=i8([1, 0, 3]))
        call millpond_table_get_many(t, [1, 2, 3], y, there, status=st)
        call fails('a value has 1 bytes, not 8')
        call check(all(nint(y(:, 3:1:-1) - x) == 0), 'nothing is written')
        call millpond_table_get_many(t, [1, 2, 3], back%name, there, bytes)
        call check(all(back%name == ['a  ', '   ', 'bbb']) .and. same(bytes, [1, 0, 3]), 'their own lengths')

        call millpond_table_delete_many(t, atoms(:2)%id)
        call millpond_table_delete_many(t, [integer ::])
        call millpond_table_put_many(t, [integer ::], x(:, :0))
        call millpond_table_scan(t, scan)
        call gives([1, 2, 3, 13], 'what is left')
    end subroutine

    subroutine order()
        type(millpond_stats) :: stats
        type(millpond_text), allocatable :: names(:)
        character(:), allocatable :: text
        integer(int64) :: count
        integer :: ranges
        call millpond_table_open_split(store, 't', [25], t, 'key=int64 engine=sqlite')
        call millpond_table_put_many(t, [30, 10, 50, 20, 40], [3, 1, 5, 2, 4])
        call millpond_table_first(t, r, found); call check(taken() == 10, 'first')
        call millpond_table_last(t, r, found); call check(taken() == 50, 'last')
        call millpond_table_next(t, 20, r, found); call check(taken() == 30, 'next')
        call millpond_table_prev(t, 20, r, found); call check(taken() == 10, 'prev')
        call millpond_table_floor(t, 20, r, found); call check(taken() == 20, 'floor')
        call millpond_table_floor(t, 9, r, found); call check(taken() == -1, 'no floor')
        call millpond_table_scan(t, scan, 20, 50_int64)
        call gives([20, 30, 40], 'a scan')
        call millpond_table_scan(t, scan, stop=41, options='reverse=true limit=3')
        call gives([40, 30, 20], 'a scan backwards')

        call millpond_table_stats(t, stats, ranges)
        call millpond_stats_range(stats, 2, count, max=r, server=text)
        found = count > 0
        call check(taken() == 50 .and. ranges == 2 .and. count == 3 .and. len(text) > 0, 'the second range')
        call millpond_stats_range(stats, 1, count, min=r)
        call check(taken() == 10, 'the first range')
        call millpond_stats_range(stats, 0, count, status=st)
        call fails('2 ranges')
        call millpond_stats_close(stats)
        call millpond_tables(store, names)
        call millpond_table_info(t, text)
        call check(named(names, 't|') .and. text == 'int64', 'the tables')
    end subroutine

    subroutine indexes()
        type(millpond_text), allocatable :: names(:)
        character(:), allocatable :: type
        integer :: cell(2), i
        real :: energy
        logical :: unique
        call millpond_table_open(store, 't', t, 'key=int64 index.energy=float64')
        call millpond_table_add_index(t, 'cell', '(int32, int32)', 'unique=true')
        do i = 1, 3
            call millpond_table_put(t, i, i, millpond_index_key('energy', 4.5 - i)// &
                                    millpond_index_key('cell', [i, 0]))
        end do
        call millpond_table_put(t, 4, 4, millpond_index_key('cell', [1, 0]), status=st)
        call fails('unique index', MILLPOND_ERR_CONFLICT)
        call millpond_index_scan(t, 'energy', scan, start=2.0)
        call millpond_scan_next(scan, r, found)
        call millpond_record_index_key(r, energy)
        call check(taken() == 2 .and. nint(10*energy) == 25, 'an index key')
        call gives([1], 'an index')

        call millpond_index_add_many(t, [1, 2], millpond_index_key('cell', reshape([5, 9, 6, 1], [2, 2])))
        call millpond_index_add(t, 3, millpond_index_key('cell', [5, 2]))
        call millpond_index_box(t, 'cell', scan, [5, 0], [7, 3])
        call millpond_scan_next(scan, r, found)
        call millpond_record_index_key(r, cell)
        call check(taken() == 3 .and. all(cell == [5, 2]), 'coordinates')
        call gives([2], 'a box')
        call millpond_index_scan(t, 'cell', scan, [5], [6], 'reverse=true')
        call gives([1, 3], 'a prefix')
        call millpond_table_indexes(t, names)
        call millpond_index_info(t, 'cell', type, unique)
        call check(named(names, 'energy|cell|') .and. type == '(int32, int32)' .and. unique, 'the indexes')
    end subroutine

    subroutine transactions()
        type(millpond_transaction) :: tx
        type(millpond_table) :: inside
        integer :: round, seen
        call millpond_table_open(store, 't', t, 'key=int64')
        call millpond_table_put(t, 1, 10)
        do round = 1, 2
            call millpond_transaction_begin(store, tx)
            call millpond_transaction_table(tx, t, inside)
            call millpond_table_get(inside, 1, seen, found)
            call millpond_table_put(inside, 1, seen + 1)
            if (round == 1) call millpond_table_put(t, 1, 20)
            call millpond_transaction_commit(tx, st)
            if (round == 1) call fails('has changed', MILLPOND_ERR_CONFLICT)
            if (round == 2) call millpond_transaction_wait(tx)
            call millpond_table_close(inside)
            call millpond_transaction_close(tx)
        end do
        call millpond_table_get(t, 1, seen, found)
        call check(seen == 21, 'only the second commits')
    end subroutine

    subroutine assumed_size(x)
        integer, intent(in) :: x(2, *)
        call millpond_table_put(t, 1, x, status=st)
    end subroutine

    subroutine mistakes()
        use, intrinsic :: ieee_arithmetic, only: ieee_value, ieee_quiet_nan
        type(millpond_key) :: unset
        integer :: x(2, 2)
        logical :: there(1)
        x = 0
        call millpond_table_put(t, 1, x, status=st)
        call fails('`table` is NULL')
        call millpond_table_open(store, 't', t, 'key=int32 index.e=float64')
        call millpond_table_put(t, 'one', x, status=st)
        call fails('not of type int32')
        call millpond_table_put(t, [1, 2], x, status=st)
        call fails('(1, 2) is not of type int32')
        call millpond_table_put(t, .true., x, status=st)
        call fails('`key` must be an integer, a real, text or a millpond_key')
        call millpond_table_put(t, unset, x, status=st)
        call fails('never given a value')
        call millpond_table_put(t, millpond_key(x), x, status=st)
        call fails('must be one key')
        call millpond_table_put(t, [integer ::], x, status=st)
        call fails('0 fields')
        call millpond_table_put(t, 'a'//achar(0), x, status=st)
        call fails('NUL')
        call millpond_table_put(t, millpond_key(1, millpond_key([1, 2])), x, status=st)
        call fails('all scalars, or all lists')
        call millpond_table_put(t, 1, x, millpond_index_key('e', ieee_value(0.0, ieee_quiet_nan)), status=st)
        call fails('NaN')
        call millpond_table_put(t, 1, x, expect=x, absent=.true., status=st)
        call fails('not both')
        call assumed_size(x)
        call fails('assumed-size')
        call millpond_table_put_many(t, 1, x, status=st)
        call fails('must be a list')
        call millpond_table_put_many(t, [1, 2, 3], x, status=st)
        call fails('there are 3 keys, and the last axis of `x` has the length 2')
        call millpond_table_put_many(t, [1, 2], x, millpond_index_key('e', [1.0]), status=st)
        call fails('there are 2 keys, and 1 in `index`')
        call millpond_table_put_many(t, [1, 2], x, bytes=i8([9, 9]), status=st)
        call fails('more than `x`')
        call millpond_table_get_many(t, [1, 2], x, there, status=st)
        call fails('`found` has the length 1')
        call millpond_index_add(t, 1, millpond_index_key('e', 1)//millpond_index_key('f', 1), st)
        call fails('one index')
        call millpond_record_key(r, x(:, 1), status=st)
        call fails('`record` is NULL')
        call millpond_table_scan(t, scan)
        call gives([integer ::], 'a table that nothing changed')
    end subroutine
end program
