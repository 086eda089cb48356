! Finding and following steps, and what they hold.
module millpond_m_steps
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_steps, millpond_step_open, millpond_latest, millpond_step_info, &
              millpond_missing_ranks, millpond_missing_subs, millpond_keys, millpond_variable, &
              millpond_shape, millpond_dims, millpond_of_rank, millpond_step_close, millpond_follow, &
              millpond_next, millpond_follower_close, millpond_unfollow

contains

    subroutine millpond_steps(stream, numbers, status)
        type(millpond_stream), intent(in) :: stream
        integer(int64), allocatable, intent(out) :: numbers(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_steps(handle_of(stream), list, count), status)
        call adopt_numbers(list, count, numbers)
    end subroutine

    subroutine millpond_step_open(stream, number, step, status)
        type(millpond_stream), intent(in) :: stream
        class(*), intent(in) :: number
        type(millpond_step), intent(out) :: step
        integer, intent(out), optional :: status
        integer(int64) :: n
        integer :: code
        code = MILLPOND_OK
        call take_integer(number, 'number', n, code)
        if (code == MILLPOND_OK) code = c_step_open(handle_of(stream), n, step%handle)
        call settle(code, status)
    end subroutine

    subroutine millpond_latest(stream, step, found, status)
        type(millpond_stream), intent(in) :: stream
        type(millpond_step), intent(out) :: step
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_latest(handle_of(stream), step%handle), status)
        found = c_associated(step%handle)
    end subroutine

    subroutine millpond_step_info(step, number, ranks, status)
        type(millpond_step), intent(in) :: step
        class(*), intent(inout), optional :: number
        integer, intent(out), optional :: ranks
        integer, intent(out), optional :: status
        integer(int64) :: n, members
        integer :: code
        code = c_step_info(step%handle, n, members)
        if (code == MILLPOND_OK .and. present(ranks)) ranks = int(members)
        if (code == MILLPOND_OK .and. present(number)) call give_integer(n, 'number', number, code)
        call settle(code, status)
    end subroutine

    subroutine millpond_missing_ranks(step, ranks, status)
        type(millpond_step), intent(in) :: step
        integer, allocatable, intent(out) :: ranks(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        integer(int64), allocatable :: numbers(:)
        call settle(c_missing_ranks(step%handle, list, count), status)
        call adopt_numbers(list, count, numbers)
        ranks = int(numbers)
    end subroutine

    subroutine millpond_missing_subs(step, names, status)
        type(millpond_step), intent(in) :: step
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_missing_subs(step%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_keys(step, names, status)
        type(millpond_step), intent(in) :: step
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_keys(step%handle, list, count), status)
        call adopt_names(list, count, names)
    end subroutine

    subroutine millpond_variable(step, name, type, ndim, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        integer, intent(out), optional :: type, ndim
        integer, intent(out), optional :: status
        integer(c_int) :: element, axes
        element = 0
        axes = 0
        call settle(c_variable(step%handle, c_text(name), element, axes), status)
        if (present(type)) type = element
        if (present(ndim)) ndim = axes
    end subroutine

    subroutine millpond_shape(step, name, shape, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        integer(int64), allocatable, intent(out) :: shape(:)
        integer, intent(out), optional :: status
        integer :: code, ndim
        call millpond_variable(step, name, ndim=ndim, status=code)
        allocate (shape(ndim), source=0_int64)
        if (code == MILLPOND_OK) code = c_shape(step%handle, c_text(name), ndim, shape)
        shape(:) = shape(ndim:1:-1)
        call settle(code, status)
    end subroutine

    subroutine millpond_dims(step, name, names, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        type(millpond_text), allocatable, intent(out) :: names(:)
        integer, intent(out), optional :: status
        type(millpond_text), allocatable :: slowest_first(:)
        type(c_ptr) :: list
        integer(int64) :: count, axis
        call settle(c_dims(step%handle, c_text(name), list, count), status)
        call adopt_names(list, count, slowest_first)
        allocate (names(count))
        do axis = 1, count
            call move_alloc(slowest_first(count + 1 - axis)%text, names(axis)%text)
        end do
    end subroutine

    subroutine millpond_of_rank(step, name, rank, start, count, status)
        type(millpond_step), intent(in) :: step
        character(*), intent(in) :: name
        integer, intent(in) :: rank
        integer(int64), allocatable, intent(out) :: start(:), count(:)
        integer, intent(out), optional :: status
        integer :: code, ndim
        call millpond_variable(step, name, ndim=ndim, status=code)
        allocate (start(ndim), count(ndim), source=0_int64)
        if (code == MILLPOND_OK) &
            code = c_of_rank(step%handle, c_text(name), int(rank, int64), ndim, start, count)
        start(:) = start(ndim:1:-1) + 1
        count(:) = count(ndim:1:-1)
        call settle(code, status)
    end subroutine

    subroutine millpond_step_close(step, status)
        type(millpond_step), intent(inout) :: step
        integer, intent(out), optional :: status
        call settle(c_step_close(step%handle), status)
        step = millpond_step()
    end subroutine

    subroutine millpond_follow(stream, follower, options, status)
        type(millpond_stream), intent(in) :: stream
        type(millpond_follower), intent(out) :: follower
        character(*), intent(in), optional :: options
        integer, intent(out), optional :: status
        character(:), allocatable :: text
        call options_text(options, text)
        call settle(c_follow(handle_of(stream), text, follower%handle), status)
    end subroutine

    subroutine millpond_next(follower, step, found, status)
        type(millpond_follower), intent(in) :: follower
        type(millpond_step), intent(out) :: step
        logical, intent(out) :: found
        integer, intent(out), optional :: status
        call settle(c_next(follower%handle, step%handle), status)
        found = c_associated(step%handle)
    end subroutine

    subroutine millpond_follower_close(follower, status)
        type(millpond_follower), intent(inout) :: follower
        integer, intent(out), optional :: status
        call settle(c_follower_close(follower%handle), status)
        follower = millpond_follower()
    end subroutine

    subroutine millpond_unfollow(stream, name, status)
        type(millpond_stream), intent(in) :: stream
        character(*), intent(in) :: name
        integer, intent(out), optional :: status
        call settle(c_unfollow(handle_of(stream), c_text(name)), status)
    end subroutine
end module
