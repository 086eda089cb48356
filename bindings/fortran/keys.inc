! Tables' keys, as the type and the bytes that C wants.
!
! Scalars arrive as class(*). Arrays arrive typed, through key_arrays.inc, since gfortran 12 passes the wrong
! elements of `atoms%id` to a class(*) array.
module millpond_m_keys
    use, intrinsic :: iso_fortran_env, only: real128
    use millpond_m_arguments
    implicit none
    private
    public :: millpond_key, millpond_index_key, operator(//), key_of_array, key_text, take_key, take_keys, &
              take_index_keys, QUAD, LONG_DOUBLE

    ! A compiler that lacks these kinds gives a negative number.
    integer, parameter :: QUAD = merge(real128, real64, real128 > 0), &
                          LONG_DOUBLE = merge(c_long_double, real64, c_long_double > 0)

    ! A scalar, or an array of rank 1 or 2. Whether an array is one tuple or many keys depends on the call.
    type :: millpond_key
        private
        ! The type of an element, as in millpond.h, or else what is wrong with it.
        character(:), allocatable :: element, mistake
        integer :: rank = 0, alignment = 1
        integer(int64) :: lengths(2) = 1
        integer(int8), allocatable :: bytes(:)
    end type

    type :: named_key
        character(:), allocatable :: name
        type(millpond_key) :: key
    end type

    ! A record's keys in one index or, joined by //, in several.
    type :: millpond_index_key
        private
        type(named_key), allocatable :: entries(:)
    end type

    ! Keys as C takes them.
    type :: key_text
        character(:), allocatable :: name, layout
        integer(int8), allocatable :: bytes(:)
        integer(int64) :: count = 1
    end type

    interface millpond_key
        module procedure key_of_scalar, key_of_texts, key_of_fields
    end interface
    interface millpond_index_key
        module procedure index_key_of_scalar, index_key_of_texts
    end interface
    interface operator(//)
        module procedure joined
    end interface

contains

    function key_of_array(element, alignment, lengths, bytes) result(key)
        character(*), intent(in) :: element
        integer, intent(in) :: alignment
        integer(int64), intent(in) :: lengths(:)
        integer(int8), intent(in) :: bytes(:)
        type(millpond_key) :: key
        key%element = element
        key%alignment = alignment
        key%rank = size(lengths)
        key%lengths(:key%rank) = lengths
        allocate (key%bytes, source=bytes)
    end function

    function key_of_scalar(x) result(key)
        class(*), intent(in) :: x
        type(millpond_key) :: key
        integer(int8), parameter :: BYTES(0) = 0
        select type (x)
        type is (millpond_key); key = x
        type is (integer(int8)); call number('int32', transfer(int(x, int32), BYTES))
        type is (integer(int16)); call number('int32', transfer(int(x, int32), BYTES))
        type is (integer(int32)); call number('int32', transfer(x, BYTES))
        type is (integer(int64)); call number('int64', transfer(x, BYTES))
        type is (real(real32)); call number('float32', transfer(x, BYTES))
        type is (real(real64)); call number('float64', transfer(x, BYTES))
        type is (character(*))
            call begin_texts(key, len(x), 1_int64)
            call set_text(key, 1_int64, x)
        class default
            ! Apart, since the two kinds may be one.
            select type (x)
            type is (real(LONG_DOUBLE)); call number('long double', transfer(x, BYTES))
            class default
                select type (x)
                type is (real(QUAD)); call number('float128', transfer(x, BYTES))
                class default; key%mistake = 'must be an integer, a real, text or a millpond_key'
                end select
            end select
        end select
    contains
        subroutine number(element, image)
            character(*), intent(in) :: element
            integer(int8), intent(in) :: image(:)
            key = key_of_array(element, size(image), [integer(int64) ::], image)
        end subroutine
    end function

    function key_of_texts(texts) result(key)
        character(*), intent(in) :: texts(:)
        type(millpond_key) :: key
        integer(int64) :: i
        call begin_texts(key, len(texts), size(texts, kind=int64))
        key%rank = 1
        do i = 1, key%lengths(1)
            call set_text(key, i, texts(i))
        end do
    end function

    subroutine begin_texts(key, length, count)
        type(millpond_key), intent(inout) :: key
        integer, intent(in) :: length
        integer(int64), intent(in) :: count
        key%element = 'str['//trim(decimal(length + 1_int64))//']'
        key%lengths(1) = count
        allocate (key%bytes((length + 1)*count), source=0_int8)
    end subroutine

    subroutine set_text(key, number, text)
        type(millpond_key), intent(inout) :: key
        integer(int64), intent(in) :: number
        character(*), intent(in) :: text
        integer(int64) :: before
        before = (number - 1)*(len(text) + 1)
        key%bytes(before + 1:before + len_trim(text)) = transfer(text, 0_int8, len_trim(text))
        if (index(text, c_null_char) > 0) key%mistake = 'cannot hold a NUL character'
    end subroutine

    ! A tuple, laid out as a struct of C. Fields that are lists of one length make a list of tuples.
    function key_of_fields(a, b, c, d, e, f, g, h) result(key)
        class(*), intent(in) :: a, b
        class(*), intent(in), optional :: c, d, e, f, g, h
        type(millpond_key) :: key, fields(8)
        integer(int64) :: offsets(8), widths(8), width, row
        integer :: n, i
        n = 0
        call add(a); call add(b); call add(c); call add(d); call add(e); call add(f); call add(g); call add(h)
        if (allocated(key%mistake)) return
        key%rank = fields(1)%rank
        key%lengths = fields(1)%lengths
        if (any(fields(:n)%rank /= min(key%rank, 1) .or. fields(:n)%lengths(1) /= key%lengths(1))) then
            key%mistake = 'must have fields that are all scalars, or all lists of one length'
            return
        end if
        key%element = '('
        width = 0
        do i = 1, n
            key%element = key%element//fields(i)%element//merge(',', ')', i < n)
            widths(i) = size(fields(i)%bytes, kind=int64)/max(1_int64, key%lengths(1))
            offsets(i) = width + modulo(-width, int(fields(i)%alignment, int64))
            width = offsets(i) + widths(i)
        end do
        width = width + modulo(-width, int(maxval(fields(:n)%alignment), int64))
        allocate (key%bytes(width*key%lengths(1)), source=0_int8)
        do row = 0, key%lengths(1) - 1
            do i = 1, n
                key%bytes(row*width + offsets(i) + 1:row*width + offsets(i) + widths(i)) = &
                    fields(i)%bytes(row*widths(i) + 1:(row + 1)*widths(i))
            end do
        end do
    contains
        subroutine add(field)
            class(*), intent(in), optional :: field
            if (.not. present(field)) return
            n = n + 1
            fields(n) = key_of_scalar(field)
            if (allocated(fields(n)%mistake)) then
                key%mistake = fields(n)%mistake
            else if (.not. allocated(fields(n)%element)) then
                key%mistake = 'has a field that was never given a value'
            else if (fields(n)%element == 'bytes') then
                call join_first_axis(fields(n))
            end if
        end subroutine
    end function

    ! Makes each column one element: a tuple, or for integer(int8) a string of bytes.
    subroutine join_first_axis(key)
        type(millpond_key), intent(inout) :: key
        if (key%element == 'bytes' .and. key%lengths(1) == 0) then
            ! A millpond_bytes of all zeros is the empty string.
            key%alignment = storage_size(0_c_intptr_t)/8
            deallocate (key%bytes)
            allocate (key%bytes(c_sizeof(c_bytes())*key%lengths(2)), source=0_int8)
        else if (key%element == 'bytes') then
            key%element = 'bytes['//trim(decimal(key%lengths(1)))//']'
        else if (key%lengths(1) < 1 .or. key%lengths(1) > 32) then
            key%mistake = 'is a tuple of '//trim(decimal(key%lengths(1)))//' fields, and must have 1 to 32'
        else
            key%element = '('//repeat(key%element//',', key%lengths(1) - 1)//key%element//')'
        end if
        key%rank = key%rank - 1
        key%lengths = [key%lengths(2), 1_int64]
    end subroutine

    ! One key, if `rank` is 0, or a list of them.
    subroutine take(given, rank, what, text, code)
        class(*), intent(in) :: given
        integer, intent(in) :: rank
        character(*), intent(in) :: what
        type(key_text), intent(inout) :: text
        integer, intent(inout) :: code
        type(millpond_key) :: key
        key = key_of_scalar(given)
        if (.not. allocated(key%mistake)) then
            if (.not. allocated(key%element)) then
                key%mistake = 'was never given a value'
            else if (key%rank == rank + 1) then
                call join_first_axis(key)
            else if (key%rank /= rank .and. rank == 0) then
                key%mistake = 'must be one key, and is an array of rank 2'
            else if (key%rank /= rank) then
                key%mistake = 'must be a list of keys, and is one'
            else if (key%element == 'bytes') then
                key%mistake = 'of integer(int8) must have rank 2, with one key in each column'
            end if
        end if
        if (allocated(key%mistake)) then
            call refuse(code, '`'//what//'` '//key%mistake)
        else
            text%layout = key%element//c_null_char
            text%count = key%lengths(1)
            call move_alloc(key%bytes, text%bytes)
        end if
    end subroutine

    ! An absent key reaches C as NULL.
    subroutine take_key(given, what, text, code)
        class(*), intent(in), optional :: given
        character(*), intent(in) :: what
        type(key_text), intent(out) :: text
        integer, intent(inout) :: code
        text%layout = c_null_char
        if (present(given)) call take(given, 0, what, text, code)
    end subroutine

    subroutine take_keys(given, what, text, code)
        class(*), intent(in) :: given
        character(*), intent(in) :: what
        type(key_text), intent(out) :: text
        integer, intent(inout) :: code
        call take(given, 1, what, text, code)
    end subroutine

    function index_key_of_scalar(name, key) result(keys)
        character(*), intent(in) :: name
        class(*), intent(in) :: key
        type(millpond_index_key) :: keys
        allocate (keys%entries(1))
        keys%entries(1)%name = c_text(name)
        keys%entries(1)%key = key_of_scalar(key)
    end function

    function index_key_of_texts(name, key) result(keys)
        character(*), intent(in) :: name, key(:)
        type(millpond_index_key) :: keys
        type(millpond_key) :: list
        list = key_of_texts(key)
        keys = index_key_of_scalar(name, list)
    end function

    function joined(first, second) result(keys)
        type(millpond_index_key), intent(in) :: first, second
        type(millpond_index_key) :: keys
        integer :: i
        allocate (keys%entries(entries_in(first) + entries_in(second)))
        do i = 1, entries_in(first)
            keys%entries(i) = first%entries(i)
        end do
        do i = 1, entries_in(second)
            keys%entries(entries_in(first) + i) = second%entries(i)
        end do
    end function

    pure integer function entries_in(keys)
        type(millpond_index_key), intent(in), optional :: keys
        entries_in = 0
        if (.not. present(keys)) return
        if (allocated(keys%entries)) entries_in = size(keys%entries)
    end function

    ! For one record, or for `count` of them. `list` points into `texts`.
    subroutine take_index_keys(given, texts, list, code, count)
        type(millpond_index_key), intent(in), optional :: given
        type(key_text), allocatable, target, intent(out) :: texts(:)
        type(c_index_key), allocatable, intent(out) :: list(:)
        integer, intent(inout) :: code
        integer(int64), intent(in), optional :: count
        integer :: i
        allocate (texts(entries_in(given)), list(entries_in(given)))
        do i = 1, size(texts)
            texts(i)%name = given%entries(i)%name
            call take(given%entries(i)%key, merge(1, 0, present(count)), 'index', texts(i), code)
            if (code /= MILLPOND_OK) return
            if (present(count)) then
                if (texts(i)%count /= count) &
                    call refuse(code, 'there are '//trim(decimal(count))//' keys, and '// &
                                trim(decimal(texts(i)%count))//' in `index`')
            end if
            list(i) = c_index_key(c_loc(texts(i)%name), c_loc(texts(i)%layout), c_null_ptr)
            if (texts(i)%count > 0) list(i)%key = c_loc(texts(i)%bytes)
        end do
    end subroutine
end module
