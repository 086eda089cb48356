! Stores, streams, attributes and followers.
program handles
    use checks
    implicit none
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    type(millpond_writer) :: w
    type(millpond_step) :: step
    type(millpond_text), allocatable :: names(:)
    character(:), allocatable :: text
    logical :: found

    select case (scenario())
    case ('stores'); call stores()
    case ('attributes'); call attributes()
    case ('following'); call following()
    case default; error stop 'no such scenario'
    end select

contains

    subroutine write_step(number)
        integer, intent(in) :: number
        call millpond_write(stream, number, w)
        call millpond_put(w, 'x', 10*number)
        call complete(w)
    end subroutine

    subroutine stores()
        type(millpond_store) :: member
        character(20) :: padded
        integer(int64) :: number
        integer :: rank, ranks
        logical :: live, done
        padded = 'out'
        call millpond_open_group(padded, 'g  ', 1, 2, member, 'memory=32M   ')
        call millpond_store_info(member, rank, ranks, live)
        call check(rank == 1 .and. ranks == 2 .and. live, 'a member')
        call millpond_alone(member, store)
        call millpond_store_info(store, size=ranks)
        call check(ranks == 1, 'alone')

        call millpond_stream_open(store, 's   ', stream, 'keep=2 drain=lazy')
        call millpond_stream_options(stream, text)
        call check(index(text, 'keep=2') > 0 .and. index(text, 'lazy') > 0, text)
        call millpond_latest(stream, step, found)
        call check(.not. found, 'no latest step')
        call check(has_steps(stream, [integer ::]), 'an empty stream')
        call write_step(1)
        call write_step(2)
        call millpond_write(stream, 2_int64**40, w)
        call millpond_done(w, done)
        call check(.not. done, 'not done')
        call millpond_commit(w)
        call millpond_wait(w, MILLPOND_COMMITTED, 60.0)
        call millpond_done(w, done)
        call millpond_writer_close(w)
        call millpond_latest(stream, step, found)
        call millpond_step_info(step, number, ranks)
        call check(done .and. found .and. number == 2_int64**40 .and. ranks == 1, 'the latest step')
        call millpond_step_info(step, rank, status=st)
        call fails('needs integer(int64)')
        call millpond_step_close(step)

        call millpond_rewind(stream, 2)
        call check(has_steps(stream, [2]), 'the steps after a rewind')
        call millpond_write(stream, 3, w)
        call millpond_abort(w, 'diverged  ')
        call millpond_wait(w, status=st)
        call fails('diverged', MILLPOND_ERR_ABORTED)
        call check(millpond_last_error_step() == 3, 'the step of the error')
        call millpond_writer_close(w)
        call millpond_drain(store)
        inquire (file='out/s/2/zarr.json', exist=found)
        call millpond_streams(store, names)
        call check(found .and. named(names, 's|'), 'drained')
        call millpond_close(store)
        call millpond_close(member)
    end subroutine

    subroutine attributes()
        character(12) :: padded
        integer(int64) :: long
        integer :: short
        real(real32) :: single
        real(real64) :: double
        padded = ' two words'
        call open_stream(store, stream)
        call millpond_write(stream, 0, w)
        call millpond_put(w, 'b/c', 1)
        call millpond_put(w, 'a', 1)
        call millpond_set_attr(w, 'i', -3_int16)
        call millpond_set_attr(w, 'j', huge(long))
        call millpond_set_attr(w, 'l', .true.)
        call millpond_set_attr(w, 'r', 0.25)
        call millpond_set_attr(w, 's', 0.1_real64)
        call millpond_set_attr(w, 't', padded)
        call millpond_set_attr_json(w, 'u', '[1, null]')
        call millpond_set_attr(w, 'z', (1, 2), st)
        call fails('an attribute is')
        call complete(w)

        call millpond_step_open(stream, 0, step)
        call millpond_keys(step, names)
        call check(named(names, 'a|b/c|'), 'the variables')
        call millpond_attr_keys(step, names)
        call check(named(names, 'i|j|l|r|s|t|u|'), 'the attributes')
        found = .false.
        call millpond_attr(step, 'i', short)
        call millpond_attr(step, 'j', long)
        call millpond_attr(step, 'l', found)
        call millpond_attr(step, 'r', single)
        call millpond_attr(step, 's', double)
        call check(short == -3 .and. long == huge(long) .and. found, 'integers and logicals')
        call check(abs(single - 0.25) <= 0 .and. abs(double - 0.1_real64) <= 0, 'reals')
        call millpond_attr_text(step, 't', text)
        call check(text//'|' == ' two words|', text)
        call millpond_attr_json(step, 'u', text)
        call check(text == '[1, null]', text)
        call millpond_attr(step, 'j', short, st)
        call fails('needs integer(int64)')
        call millpond_attr(step, 'i', found, st)
        call fails('not a logical')
        call millpond_attr(step, 't', padded, st)
        call fails('millpond_attr_text')
        call millpond_attr_text(step, 'absent', text, st)
        call fails('absent', MILLPOND_ERR_NOT_FOUND)
        call check(len(text) == 0, 'no text after a failure')
        call millpond_step_close(step)
        call millpond_close(store)
    end subroutine

    subroutine following()
        type(millpond_follower) :: follower
        integer :: i, number
        call open_stream(store, stream)
        call millpond_follow(stream, follower, 'timeout=10ms')
        call millpond_next(follower, step, found, st)
        call fails('"s"', MILLPOND_ERR_TIMEOUT)
        call check(.not. found, 'no step yet')
        call millpond_follower_close(follower)
        do i = 0, 2
            call write_step(i)
        end do
        call millpond_finish(stream)
        call millpond_follow(stream, follower, 'name=plots after=0 until=finish')
        do i = 1, 2
            call millpond_next(follower, step, found)
            call millpond_step_info(step, number)
            call check(found .and. number == i, 'the next step')
            call millpond_step_close(step)
        end do
        call millpond_next(follower, step, found)
        call check(.not. found, 'the end')
        call millpond_follower_close(follower)

        ! A name that is forgotten starts again.
        call millpond_unfollow(stream, 'plots')
        call millpond_follow(stream, follower, 'name=plots')
        call millpond_next(follower, step, found)
        call millpond_step_info(step, number)
        call check(number == 0, 'the first step')
        call millpond_step_close(step)
        call millpond_follower_close(follower)
        call millpond_close(store)
    end subroutine
end program
