! The calls that take an array, for one element type; see elements.inc.
!
! Where the library keeps the array, `x` is a pointer with intent(in). The compiler then accepts only a
! target or a pointer, and may not pass a temporary copy. gfortran 12 still would for a vector subscript,
! unless `x` is also asynchronous.
private
public :: millpond_put, millpond_put_nocopy, millpond_append, millpond_append_nocopy, millpond_reserve, &
          millpond_read, millpond_protect, millpond_protect_append

interface millpond_put
    module procedure put
end interface
interface millpond_put_nocopy
    module procedure put_nocopy
end interface
interface millpond_append
    module procedure append
end interface
interface millpond_append_nocopy
    module procedure append_nocopy
end interface
interface millpond_reserve
    module procedure reserve
end interface
interface millpond_read
    module procedure read_box
end interface
interface millpond_protect
    module procedure protect
end interface
interface millpond_protect_append
    module procedure protect_append32, protect_append64
end interface

contains

subroutine put(writer, name, x, shape, start, halo, fill, dims, as, status)
    type(millpond_writer), intent(in) :: writer
    character(*), intent(in) :: name
    dimension :: x(..)
    target :: x
    intent(in) :: x, fill
    optional :: fill
    integer(int64), intent(in), optional :: shape(:), start(:)
    integer, intent(in), optional :: halo(:), as
    character(*), intent(in), optional :: dims
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe(block, x)
    call reinterpret(block, as)
    if (present(fill)) then
        call put_block(writer, name, block, .false., shape, start, halo, dims, status, fill)
    else
        call put_block(writer, name, block, .false., shape, start, halo, dims, status)
    end if
end subroutine

subroutine put_nocopy(writer, name, x, shape, start, halo, fill, dims, as, status)
    type(millpond_writer), intent(in) :: writer
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x, fill
    optional :: fill
    integer(int64), intent(in), optional :: shape(:), start(:)
    integer, intent(in), optional :: halo(:), as
    character(*), intent(in), optional :: dims
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_kept(block, name, x)
    call reinterpret(block, as)
    if (present(fill)) then
        call put_block(writer, name, block, .true., shape, start, halo, dims, status, fill)
    else
        call put_block(writer, name, block, .true., shape, start, halo, dims, status)
    end if
end subroutine

! The library appends only dense arrays, so the compiler packs any other.
subroutine append(writer, name, x, dims, as, status)
    type(millpond_writer), intent(in) :: writer
    character(*), intent(in) :: name
    dimension :: x(..)
    target :: x
    contiguous :: x
    intent(in) :: x
    character(*), intent(in), optional :: dims
    integer, intent(in), optional :: as
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe(block, x)
    call reinterpret(block, as)
    call append_block(writer, name, block, .false., dims, status)
end subroutine

subroutine append_nocopy(writer, name, x, dims, as, status)
    type(millpond_writer), intent(in) :: writer
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x
    character(*), intent(in), optional :: dims
    integer, intent(in), optional :: as
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_kept(block, name, x)
    call reinterpret(block, as)
    call append_block(writer, name, block, .true., dims, status)
end subroutine

subroutine reserve(writer, name, x, count, shape, start, fill, dims, status)
    type(millpond_writer), intent(in) :: writer
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    intent(inout) :: x
    integer(int64), intent(in) :: count(:)
    integer(int64), intent(in), optional :: shape(:), start(:)
    intent(in) :: fill
    optional :: fill
    character(*), intent(in), optional :: dims
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_dense(block, c_null_ptr, count, ELEMENT)
    if (size(count) /= rank(x)) &
        call refuse(block%code, '"'//trim(name)//'": `count` needs one entry for each axis of the pointer')
    if (present(fill)) then
        call reserve_block(writer, name, block, shape, start, dims, fill)
    else
        call reserve_block(writer, name, block, shape, start, dims)
    end if
    if (block%code == MILLPOND_OK) call point(x, block%address, count)
    call settle(block%code, status)
end subroutine

subroutine read_box(step, name, x, start, halo, as, status)
    type(millpond_step), intent(in) :: step
    character(*), intent(in) :: name
    dimension :: x(..)
    target :: x
    intent(inout) :: x
    integer(int64), intent(in), optional :: start(:)
    integer, intent(in), optional :: halo(:), as
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe(block, x)
    call reinterpret(block, as)
    call read_block(step, name, block, start, halo, status)
end subroutine

subroutine protect(stream, name, x, shape, start, halo, status)
    type(millpond_stream), intent(in) :: stream
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x
    integer(int64), intent(in), optional :: shape(:), start(:)
    integer, intent(in), optional :: halo(:)
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_kept(block, name, x)
    call protect_block(stream, name, block, shape, start, halo, status)
end subroutine

subroutine protect_append32(stream, name, x, count, status)
    type(millpond_stream), intent(in) :: stream
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x
    integer(int32), pointer, intent(in) :: count
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_kept(block, name, x)
    call protect_rows(stream, name, block, status, count32=count)
end subroutine

subroutine protect_append64(stream, name, x, count, status)
    type(millpond_stream), intent(in) :: stream
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x
    integer(int64), pointer, intent(in) :: count
    integer, intent(out), optional :: status
    type(array_block) :: block
    call describe_kept(block, name, x)
    call protect_rows(stream, name, block, status, count64=count)
end subroutine

! Measures the strides between neighbouring elements, which takes no knowledge of descriptors.
! It is typed because gfortran 12 reads beyond the descriptor when it passes `x` on as class(*).
subroutine describe(block, x)
    type(array_block), intent(out) :: block
    dimension :: x(..)
    target :: x
    intent(in) :: x
    integer(int64) :: lengths(rank(x)), offsets(rank(x))
    integer(c_intptr_t) :: first
    integer :: axis
    do axis = 1, rank(x)
        lengths(axis) = size(x, axis, int64)
    end do
    call describe_dense(block, c_null_ptr, lengths, ELEMENT)
    if (any(lengths <= 0)) return
    offsets = 0
    block%address = locate(x, offsets)
    first = transfer(block%address, first)
    do axis = 1, rank(x)
        if (lengths(axis) == 1) cycle
        offsets(axis) = 1
        block%strides_bytes(rank(x) + 1 - axis) = transfer(locate(x, offsets), first) - first
        offsets(axis) = 0
    end do
end subroutine

subroutine describe_kept(block, name, x)
    type(array_block), intent(out) :: block
    character(*), intent(in) :: name
    dimension :: x(..)
    pointer :: x
    asynchronous :: x
    intent(in) :: x
    if (associated(x)) then
        call describe(block, x)
        call check_keepable(block, name, is_dense(x))
    else
        call describe_dense(block, c_null_ptr, [integer(int64) ::], ELEMENT)
        call refuse(block%code, '"'//trim(name)//'": the array is not allocated')
    end if
end subroutine
