! Files.
program files
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_file) :: f

    call millpond_open('out', store)
    select case (scenario())
    case ('types'); call types()
    case ('offsets'); call offsets()
    case ('names'); call names()
    case ('bad_input'); call bad_input([1, 2])
    case default; call all_or_nothing()
    end select
    call millpond_close(store)

contains

    subroutine save(name, text)
        character(*), intent(in) :: name, text
        call millpond_file_open(store, name, 'w', f, 'drain=lazy permissions=600')
        call millpond_file_pwrite(f, text, 0)
        call millpond_file_close(f)
    end subroutine

    logical function holds(name, text)
        character(*), intent(in) :: name, text
        type(millpond_file) :: own
        character(64) :: found
        integer(int64) :: bytes
        found = ''
        call millpond_file_open(store, name, 'r', own)
        call millpond_file_pread(own, found, 0, bytes)
        call millpond_file_close(own)
        holds = bytes == len(text) .and. found == text
    end function

    subroutine types()
        integer :: grid(3, 2) = reshape([1, 2, 3, 4, 5, 6], [3, 2]), back(3, 2), unit
        call millpond_file_open(store, 'types', 'a+', f)
        call millpond_file_append(f, grid(::2, :))
        call millpond_file_append(f, [1_int8, 2_int8])
        call millpond_file_append(f, 3_int16)
        call millpond_file_append(f, 4_int64)
        call millpond_file_append(f, real(grid, real32))
        call millpond_file_append(f, 0.5_real64)
        call millpond_file_append(f, (1.0_real32, 2.0_real32))
        call millpond_file_append(f, [(3.0_real64, 4.0_real64)])
        call millpond_file_append(f, [.true., .false.])
        call millpond_file_append(f, .true._c_bool)
        call millpond_file_append(f, ['ab ', 'cde'])
        call millpond_file_append(f, grid(:0, :))
        back = 0
        call millpond_file_pread(f, back(:2, :), 0)
        call check(all(back == reshape([1, 3, 0, 4, 6, 0], [3, 2])), 'a read into a section')
        call millpond_file_close(f)
        open (newunit=unit, file='plain', access='stream')
        write (unit) grid(::2, :), 1_int8, 2_int8, 3_int16, 4_int64, real(grid, real32), 0.5_real64, &
            (1.0_real32, 2.0_real32), (3.0_real64, 4.0_real64), .true., .false., .true._c_bool, 'ab cde'
        close (unit)
    end subroutine

    subroutine offsets()
        integer(int64), parameter :: FAR = 5*2_int64**30
        integer(int64) :: bytes
        integer :: number
        logical :: found, writing
        number = 0
        call millpond_file_open(store, 'f', 'w+', f, 'whole=true')
        call millpond_file_pwrite(f, 7, FAR)
        call millpond_file_pread(f, number, FAR)
        call millpond_file_size(f, bytes)
        call check(number == 7 .and. bytes == FAR + 4, 'an offset of 64 bits')
        call millpond_file_pwrite(f, 'abcdef', 1)
        call millpond_file_pwrite(f, 'X', 2)
        call millpond_file_truncate(f, 4)
        call millpond_file_sync(f)
        call millpond_file_info(store, 'f', found, writing=writing)
        call check(found .and. writing, 'it is being written')
        call millpond_file_close(f)
        call millpond_file_close(f)
        call check(holds('f', achar(0)//'aXc'), 'offsets count from 0')
    end subroutine

    subroutine names()
        type(millpond_text), allocatable :: list(:)
        integer(int64) :: bytes
        integer :: permissions
        real(real64) :: modified
        logical :: found, buffered
        call execute_command_line('mkdir out/sub')
        call save('sub/b   ', 'b')
        call save('sub/gone', 'gone')
        call save('tmp', 'new')
        call millpond_file_info(store, 'tmp', found, bytes, permissions, modified, buffered)
        call check(found .and. bytes == 3 .and. permissions == int(o'600'), 'the size and the mode')
        call check(buffered .and. modified > 1.7e9_real64, 'the state and the time')
        call millpond_rename_file(store, 'tmp', 'sub/a')
        call millpond_remove_file(store, 'sub/gone')
        call millpond_files(store, list, 'sub')
        call check(named(list, 'a|b|'), 'the list of a folder')
        call millpond_file_info(store, 'tmp', found)
        call check(.not. found, 'the old name has gone')
        call save('a', '')
        call millpond_files(store, list)
        call check(list(1)%text == 'a', 'the list of the store')
    end subroutine

    subroutine all_or_nothing()
        type(millpond_transaction) :: tx
        call save('f', 'earlier')
        call millpond_file_open(store, 'f', 'w', f)
        call millpond_file_pwrite(f, 'half', 0)
        call millpond_file_abandon(f)
        call millpond_transaction_begin(store, tx)
        call millpond_transaction_file(tx, 'f', f)
        call millpond_file_pwrite(f, 'new', 0)
        call millpond_file_close(f)
        call check(holds('f', 'earlier'), 'nothing shows before the commit')
        call millpond_transaction_commit(tx)
        call millpond_transaction_wait(tx)
        call millpond_transaction_close(tx)
        call check(holds('f', 'new'), 'the commit replaces it')
    end subroutine

    subroutine bad_input(unsized)
        integer, intent(in) :: unsized(*)
        real(real64) :: number
        number = 0
        call save('f', 'data')
        call millpond_file_pwrite(f, 1, 0, st); call fails('`file` is NULL')
        call millpond_file_open(store, 'absent', 'r', f, status=st)
        call fails('absent', MILLPOND_ERR_NOT_FOUND)
        call millpond_file_open(store, 'f', 'write', f, status=st); call fails('write')
        call millpond_file_open(store, 'f', 'r+', f)
        call millpond_file_pwrite(f, 1, 0.0, st); call fails('`offset` must be an integer')
        call millpond_file_pwrite(f, 1, -1, st); call fails('cannot be negative')
        call millpond_file_pwrite(f, unsized, 0, st); call fails('assumed-size')
        call millpond_file_pread(f, number, 0, status=st); call fails('has 4 bytes from offset 0, not the 8')
        call millpond_file_truncate(f, 'all', st); call fails('`bytes` must be an integer')
        call millpond_file_close(f)
        call check(holds('f', 'data'), 'nothing has changed')
    end subroutine
end program
