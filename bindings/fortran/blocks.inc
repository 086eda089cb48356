! A Fortran array as the block that C wants. Column-major memory is row-major memory with the axes in
! reverse, so only the descriptions are turned round here, and no element moves.
module millpond_m_blocks
    use millpond_m_arguments
    implicit none
    private
    public :: array_block, describe_dense, place, reinterpret, interior, block_options
    public :: is_dense, check_keepable

    integer, parameter :: ELEMENT_BYTES(MILLPOND_C128) = [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16]

    ! The lists are in C's order and count from 0. One that is not allocated reaches C as NULL.
    type :: array_block
        integer :: code = MILLPOND_OK, element = 0, ndim = 0
        ! The array's first element, halo included.
        type(c_ptr) :: address = c_null_ptr
        integer(int64), allocatable :: count(:), strides_bytes(:), shape(:), start(:), halo(:)
    end type

contains

    subroutine describe_dense(block, address, lengths, element)
        type(array_block), intent(out) :: block
        type(c_ptr), intent(in) :: address
        integer(int64), intent(in) :: lengths(:)
        integer, intent(in) :: element
        integer :: axis
        block%element = element
        block%address = address
        block%ndim = size(lengths)
        allocate (block%count(block%ndim), block%strides_bytes(block%ndim))
        block%count(:) = lengths(block%ndim:1:-1)
        do axis = 1, block%ndim
            block%strides_bytes(axis) = ELEMENT_BYTES(element)*product(block%count(axis + 1:))
        end do
        if (any(lengths < 0)) call refuse(block%code, 'the lengths '//trim(listed(lengths))// &
                                          ' cannot be negative; give a section of an assumed-size array')
    end subroutine

    ! Takes the halo off the block's lengths, and says where the rest lies in the global array.
    subroutine place(block, name, shape, start, halo)
        type(array_block), intent(inout) :: block
        character(*), intent(in) :: name
        integer(int64), intent(in), optional :: shape(:), start(:)
        integer, intent(in), optional :: halo(:)
        integer(int64) :: first(block%ndim), lengths(block%ndim)
        integer :: n
        n = block%ndim
        if (present(shape)) call check_axes('shape', size(shape))
        if (present(start)) call check_axes('start', size(start))
        if (present(halo)) call check_axes('halo', size(halo))
        if (block%code /= MILLPOND_OK) return

        lengths = block%count(n:1:-1)
        if (present(halo)) then
            if (any(halo < 0 .or. halo > lengths/2)) then
                call fails('`halo` is '//trim(listed(int(halo, int64)))// &
                           ', which does not fit twice into the lengths '//trim(listed(lengths)))
                return
            end if
            lengths = lengths - 2*int(halo, int64)
            block%count(:) = lengths(n:1:-1)
            block%halo = int(halo(n:1:-1), int64)
        end if

        first = 1
        if (present(start)) first = start
        if (any(first < 1)) then
            call fails('`start` is '//trim(listed(first))//', but counts from 1')
            return
        end if
        block%start = first(n:1:-1) - 1

        if (.not. present(shape)) then
            if (any(first /= 1)) call fails('`start` needs `shape`')
            return
        end if
        if (any(first - 1 > max(shape, -1_int64) - lengths)) &
            call fails('a block of '//trim(listed(lengths))//' at '//trim(listed(first))// &
                       ' lies outside the shape '//trim(listed(shape)))
        block%shape = shape(n:1:-1)
    contains
        subroutine check_axes(what, entries)
            character(*), intent(in) :: what
            integer, intent(in) :: entries
            if (entries /= n) call fails('`'//what//'` has '//trim(decimal(int(entries, int64)))// &
                                         ' entries, but the array has rank '//decimal(int(n, int64)))
        end subroutine

        subroutine fails(message)
            character(*), intent(in) :: message
            call refuse(block%code, '"'//trim(name)//'": '//message)
        end subroutine
    end subroutine

    ! The same bits as an element type that Fortran lacks.
    subroutine reinterpret(block, as)
        type(array_block), intent(inout) :: block
        integer, intent(in), optional :: as
        if (.not. present(as)) return
        if (as < 1 .or. as > size(ELEMENT_BYTES)) then
            call refuse(block%code, '`as` must be a constant such as MILLPOND_U8')
        else if (ELEMENT_BYTES(as) /= ELEMENT_BYTES(block%element)) then
            call refuse(block%code, '`as` names a type of another size than the elements of the array')
        else
            block%element = as
        end if
    end subroutine

    ! The first element inside the halo.
    type(c_ptr) function interior(block)
        type(array_block), intent(in) :: block
        interior = block%address
        if (.not. (allocated(block%halo) .and. c_associated(interior))) return
        interior = transfer(transfer(interior, 0_c_intptr_t) + sum(block%halo*block%strides_bytes), interior)
    end function

    ! Through a C descriptor, since gfortran 12's own passes `particles%x` off as contiguous.
    logical(c_bool) function is_dense(x) bind(c, name='')
        type(*), intent(in), target :: x(..)
        is_dense = is_contiguous(x)
    end function

    ! For an array whose address outlives the call.
    subroutine check_keepable(block, name, dense)
        type(array_block), intent(inout) :: block
        character(*), intent(in) :: name
        logical(c_bool), intent(in) :: dense
        if (dense .or. any(block%count == 0)) return
        call refuse(block%code, '"'//trim(name)//'": an array that is kept must be contiguous; '// &
                    'for the interior of one, give the whole array and `halo`')
    end subroutine

    ! The options of a put, an append or a reserve, with the names of the axes turned round.
    subroutine block_options(block, options, fill, dims, kept)
        type(array_block), intent(inout) :: block
        character(:), allocatable, intent(out) :: options
        class(*), intent(in), optional :: fill
        character(*), intent(in), optional :: dims
        logical, intent(in) :: kept
        integer :: last, comma
        options = ''
        if (kept) options = 'copy=false;'
        if (present(fill)) options = options//'fill="'//trim(element_text(fill))//'";'
        if (present(dims)) then
            if (index(dims, '"') > 0) call refuse(block%code, '`dims` cannot hold a double quote')
            options = options//'dims="'
            last = len_trim(dims)
            do
                comma = index(dims(:last), ',', back=.true.)
                options = options//dims(comma + 1:last)//merge(',', '"', comma > 0)
                if (comma == 0) exit
                last = comma - 1
            end do
        end if
        options = options//c_null_char
    end subroutine

    ! With enough digits to be read back exactly.
    function element_text(element) result(text)
        class(*), intent(in) :: element
        character(64) :: text
        character(*), parameter :: REALS = '(es25.17e3, :, ",", es25.17e3)'
        text = ''
        select type (element)
        type is (logical(c_bool)); text = merge('1', '0', element)
        type is (logical); text = merge('1', '0', element)
        type is (integer(int8)); write (text, '(i0)') element
        type is (integer(int16)); write (text, '(i0)') element
        type is (integer(int32)); write (text, '(i0)') element
        type is (integer(int64)); write (text, '(i0)') element
        type is (real(real32)); write (text, REALS) element
        type is (real(real64)); write (text, REALS) element
        type is (complex(real32)); write (text, REALS) element
        type is (complex(real64)); write (text, REALS) element
        end select
        text = adjustl(text)
    end function
end module
