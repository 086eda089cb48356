! Putting, appending, reserving and reading, once an array is described and its type no longer matters.
! It passes on what it uses, so that typed.inc needs only this module.
module millpond_m_transfers
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_blocks
    use millpond_m_checkpoints, only: protect_block, protect_rows
    use millpond_m_steps, only: millpond_shape
    implicit none

contains

    subroutine put_block(writer, name, block, kept, shape, start, halo, dims, status, fill)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        logical, intent(in) :: kept
        integer(int64), intent(in), optional :: shape(:), start(:)
        integer, intent(in), optional :: halo(:)
        character(*), intent(in), optional :: dims
        integer, intent(out), optional :: status
        class(*), intent(in), optional :: fill
        character(:), allocatable :: options
        call place(block, name, shape, start, halo)
        call block_options(block, options, fill, dims, kept)
        if (block%code == MILLPOND_OK) &
            block%code = c_put_strided(writer%handle, c_text(name), block%element, block%ndim, block%shape, &
                                       block%start, block%count, block%strides_bytes, interior(block), &
                                       options)
        call settle(block%code, status)
    end subroutine

    subroutine append_block(writer, name, block, kept, dims, status)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        logical, intent(in) :: kept
        character(*), intent(in), optional :: dims
        integer, intent(out), optional :: status
        character(:), allocatable :: options
        call block_options(block, options, dims=dims, kept=kept)
        if (block%code == MILLPOND_OK) &
            block%code = c_append(writer%handle, c_text(name), block%element, block%ndim, block%count, &
                                  block%address, options)
        call settle(block%code, status)
    end subroutine

    ! Leaves the address and the status in `block`.
    subroutine reserve_block(writer, name, block, shape, start, dims, fill)
        type(millpond_writer), intent(in) :: writer
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        integer(int64), intent(in), optional :: shape(:), start(:)
        character(*), intent(in), optional :: dims
        class(*), intent(in), optional :: fill
        character(:), allocatable :: options
        call place(block, name, shape, start)
        call block_options(block, options, fill, dims, kept=.false.)
        if (block%code == MILLPOND_OK) &
            block%code = c_reserve(writer%handle, c_text(name), block%element, block%ndim, block%shape, &
                                   block%start, block%count, options, block%address)
    end subroutine

    subroutine read_block(step, name, block, start, halo, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        type(array_block), intent(inout) :: block
        integer(int64), intent(in), optional :: start(:)
        integer, intent(in), optional :: halo(:)
        integer, intent(out), optional :: status
        integer(int64), allocatable :: stored(:)
        ! With the stored shape, a box that does not fit it is reported in Fortran's order.
        if (block%code == MILLPOND_OK) call millpond_shape(step, name, stored, block%code)
        if (block%code == MILLPOND_OK) then
            if (size(stored) /= block%ndim) &
                call refuse(block%code, '"'//trim(name)//'" has the shape '//trim(listed(stored))// &
                            ', but the array has rank '//decimal(int(block%ndim, int64)))
            call place(block, name, stored, start, halo)
        end if
        if (block%code == MILLPOND_OK) &
            block%code = c_read_strided(step%handle, c_text(name), block%element, block%ndim, block%start, &
                                        block%count, block%strides_bytes, interior(block))
        call settle(block%code, status)
    end subroutine
end module
