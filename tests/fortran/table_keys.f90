! Every type of key. With no scenario, it reads the tables that tests/c/table_keys.c has written.
program table_keys
    use, intrinsic :: iso_c_binding, only: c_long_double
    use, intrinsic :: iso_fortran_env, only: real128
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_table) :: t
    type(millpond_record) :: r
    logical :: found

    call millpond_open('out', store)
    select case (scenario())
    case ('orders'); call orders()
    case default; call written_in_c()
    end select
    call millpond_record_close(r)
    call millpond_table_close(t)
    call millpond_close(store)

contains

    subroutine use_table(name, options)
        character(*), intent(in) :: name
        character(*), intent(in), optional :: options
        call millpond_table_close(t)
        call millpond_table_open(store, name, t, options)
    end subroutine

    ! Puts three keys that descend, and leaves the highest in `r`.
    subroutine descend(type, keys)
        character(*), intent(in) :: type
        type(millpond_key), intent(in) :: keys
        type(millpond_scan) :: scan
        integer, save :: tables = 0
        integer :: i, place
        tables = tables + 1
        call use_table(achar(iachar('a') + tables), 'key="'//type//'"')
        call millpond_table_put_many(t, keys, [3, 2, 1])
        call millpond_table_scan(t, scan)
        do i = 1, 3
            call millpond_record_close(r)
            call millpond_scan_next(scan, r, found)
            call millpond_record_value(r, place)
            call check(place == i, 'the order of '//type)
        end do
        call millpond_scan_close(scan)
    end subroutine

    integer function value_at(key)
        class(*), intent(in) :: key
        value_at = -1
        call millpond_table_get(t, key, value_at, found)
    end function

    subroutine orders()
        integer(int64) :: wide
        integer(int8) :: bytes(3)
        integer :: narrow, cell(2), length
        real(real64) :: point(2)
        character(6) :: text
        call descend('int64', millpond_key([huge(wide), 0_int64, -huge(wide)]))
        call millpond_record_key(r, wide)
        call check(wide == huge(wide), 'int64')
        call millpond_record_key(r, narrow, status=st)
        call fails('does not fit int32')
        call descend('float32', millpond_key([0.1, -0.0, -2.0]))
        call check(value_at(0.0) == 2, 'both zeros')

        call descend('str', millpond_key(['neon ', 'argon', '     ']))
        call check(value_at('neon') == 3, 'blanks at the end')
        call check(value_at('') == 1, 'no text')
        text = '------'
        call millpond_record_key(r, text(:3), status=st)
        call fails('the key has 4 bytes, and there is room for 3')
        call millpond_record_key(r, text)
        call check(text == 'neon', 'text')

        call descend('bytes', millpond_key(reshape([integer(int8) :: -1, 0, 1, 0, 0, 5], [2, 3])))
        call millpond_record_key(r, bytes, status=st)
        call fails('give `length`')
        call millpond_record_key(r, bytes, length=length)
        call check(length == 2 .and. all(bytes(:2) == [-1, 0]), 'bytes')
        call millpond_table_put(t, millpond_key(bytes(:0)), 9)
        call check(value_at(millpond_key(bytes(:0))) == 9, 'no bytes')

        call descend('(int64, int64)', millpond_key(reshape([2, -5, 1, 7, 1, 6], [2, 3])))
        call millpond_record_key(r, cell)
        call millpond_table_get(t, cell, narrow, found)
        call check(all(cell == [2, -5]) .and. narrow == 3, 'coordinates')
        call millpond_table_put(t, i8([1, 8]), 4)
        call millpond_table_delete(t, [1, 7])
        call millpond_record_close(r)
        call millpond_table_next(t, [1, 6], r, found)
        call millpond_record_key(r, narrow, field=2)
        call check(narrow == 8, 'the next coordinates')
        call descend('(float64, float64)', millpond_key(reshape([2.5, 1.0, 2.5, 0.0, -1.0, 9.0], [2, 3])))
        call millpond_record_key(r, point)
        call check(all(nint(2*point) == [5, 2]), 'a point')

        call descend('(str, float64, int32)', &
                     millpond_key(millpond_key(['tin', 'tin', 'fe ']), &
                                  millpond_key([2.0_real64, 1.0_real64, 3.0_real64]), &
                                  millpond_key([7, 8, 9])))
        call check(value_at(millpond_key('tin', 1.0, 8)) == 2, 'a mixed tuple')
        call millpond_record_key(r, text, field=1)
        call millpond_record_key(r, narrow, field=3)
        call check(text == 'tin' .and. narrow == 7, 'its fields')
        call millpond_record_key(r, narrow, field=0, status=st)
        call fails('counts from 1')
    end subroutine

    subroutine written_in_c()
        real(c_long_double), parameter :: ABOVE_ONE = 1 + epsilon(1.0_c_long_double)
        real(c_long_double) :: long
        real(real128) :: quad
        call use_table('int32'); call check(value_at(-256) == 1, 'int32')
        call use_table('uint32'); call check(value_at(2_int64**31) == 3, 'uint32')
        call use_table('float32'); call check(value_at(0.1) == 5, 'float32')
        call use_table('float64'); call check(value_at(0.1_real64) == 5, 'float64')
        call use_table('str'); call check(value_at('ab') == 3, 'str')
        call use_table('bytes'); call check(value_at(millpond_key([0_int8, -1_int8])) == 3, 'bytes')
        call use_table('ions'); call check(value_at(millpond_key('argon', 40.0_real128, 1)) == 2, 'a struct')
        call use_table('mixed')
        call check(value_at(millpond_key(0, 'aa', millpond_key([0_int8, 0_int8]))) == 2, 'pointers')

        ! The compiler's own conversion to binary128 is the oracle.
        call use_table('long double')
        call check(value_at(ABOVE_ONE) == 9, 'long double')
        call check(value_at(real(ABOVE_ONE, real128)) == 9, 'its last digit')
        call check(value_at(real(tiny(long), real128)*epsilon(long)) == 5, 'the smallest')
        call check(value_at(real(-huge(long), real128)) == 1, 'the lowest')
        call millpond_table_next(t, 1, r, found)
        call millpond_record_key(r, long)
        call millpond_record_key(r, quad)
        call check(abs(long - ABOVE_ONE) <= 0 .and. abs(quad - ABOVE_ONE) <= 0, 'both ways back')
        print '(a)', 'read'
    end subroutine
end program
