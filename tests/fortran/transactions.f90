! Transactions, sub-transactions, claims and services. One process stands for every rank.
program transactions
    use checks
    implicit none
    type(millpond_store) :: store, other
    type(millpond_stream) :: stream, second
    type(millpond_transaction) :: tx
    type(millpond_writer) :: w, w2
    type(millpond_step) :: step
    type(millpond_text), allocatable :: names(:)

    select case (scenario())
    case ('claims'); call claims()
    case ('subs'); call subs()
    case ('partial'); call partial()
    case ('services'); call services()
    case default; call replace_the_server()
    end select
    call millpond_close(other)
    call millpond_close(store)

contains

    subroutine write_in(into, number, x)
        type(millpond_stream), intent(in) :: into
        integer, intent(in) :: number, x
        call millpond_transaction_write(tx, into, number, w)
        call millpond_put(w, 'x', x)
        call millpond_writer_close(w)
    end subroutine

    subroutine finish()
        logical :: done
        call millpond_transaction_commit(tx)
        call millpond_transaction_wait(tx)
        call millpond_transaction_done(tx, done)
        call check(done, 'done')
        call millpond_transaction_close(tx)
    end subroutine

    subroutine claims()
        integer :: number, x
        logical :: found
        call open_stream(store, stream)
        call millpond_open('other', other)
        call millpond_stream_open(other, 'squares', second)
        call millpond_transaction_begin(store, tx)
        call write_in(stream, 9, 9)
        call millpond_transaction_abort(tx, 'diverged')
        call millpond_transaction_wait(tx, status=st)
        call fails('diverged', MILLPOND_ERR_ABORTED)
        call millpond_transaction_close(tx)
        call millpond_transaction_begin(store, tx)
        call write_in(stream, 0, 2)
        call write_in(stream, 1, 3)
        call finish()
        call millpond_finish(stream)
        do
            call millpond_transaction_begin(store, tx)
            call millpond_claim(tx, stream, step, found, 'name=squares until=finish')
            if (.not. found) exit
            call millpond_step_info(step, number)
            call millpond_read(step, 'x', x)
            call write_in(second, number, x*x)
            call millpond_remove(tx, step)
            call millpond_step_close(step)
            call finish()
        end do
        call finish()
        call check(has_steps(stream, [integer ::]), 'all are removed')
        call check(has_steps(second, [0, 1]), 'all are moved')
        call check(value_of(second, 1, 'x') == 9, 'the result')
    end subroutine

    subroutine begin_as_two_ranks()
        call open_stream(store, stream, 'group=g rank=0 size=2')
        call open_stream(other, second, 'group=g rank=1 size=2')
        call millpond_write(stream, 0, w)
        call millpond_write(second, 0, w2)
    end subroutine

    subroutine subs()
        type(millpond_writer) :: sub
        call begin_as_two_ranks()
        call millpond_sub(w, 'fine', sub, ranks=[1], status=st)
        call fails('not on its list', MILLPOND_ERR_DENIED)
        call millpond_sub(w2, 'fine', sub, ranks=[1])
        call millpond_put(sub, 'fine', 2)
        call complete(sub)
        call millpond_sub(w, 'extra', sub, count=1, options='optional=true')
        call millpond_put(sub, 'extra', 4)
        call millpond_abort(sub)
        call millpond_writer_close(sub)
        call millpond_commit(w2)
        call complete(w)
        call complete(w2)
        call check(value_of(stream, 0, 'fine') == 2, 'what the sub-transaction put')
        call millpond_step_open(stream, 0, step)
        call millpond_missing_subs(step, names)
        call check(named(names, 'extra|'), 'the one that failed')
        call millpond_step_close(step)
    end subroutine

    subroutine partial()
        integer, allocatable :: ranks(:)
        integer :: number
        call begin_as_two_ranks()
        call millpond_commit(w2)
        call complete(w)
        call complete(w2)
        call millpond_abandon(other)
        call millpond_write_partial(stream, 1, w)
        call complete(w)
        call millpond_transaction_begin(store, tx, 'output', 'partial=true')
        call write_in(stream, 2, 2)
        call finish()
        do number = 0, 2
            call millpond_step_open(stream, number, step)
            call millpond_missing_ranks(step, ranks)
            call check(size(ranks) == min(number, 1) .and. all(ranks == 1), 'the missing ranks')
            call millpond_step_close(step)
        end do
    end subroutine

    subroutine services()
        type(millpond_service) :: old, new
        logical :: retiring, retired
        call millpond_open('out', store)
        call millpond_service_open(store, 'viz', 'old  ', old)
        call millpond_service_open(store, 'viz', 'new', new)
        call millpond_service_ready(old)
        call millpond_transaction_begin(store, tx)
        call millpond_add_service(tx, 'viz', 'old')
        call finish()
        call millpond_lookup(store, 'viz', names)
        call millpond_service_retiring(old, retiring)
        call check(named(names, 'old|') .and. .not. retiring, 'the first provider')

        call millpond_transaction_begin(store, tx)
        call millpond_add_service(tx, 'viz', 'new')
        call millpond_retire_service(tx, 'viz', 'old')
        call millpond_transaction_commit(tx)
        call millpond_transaction_wait(tx, timeout=0.01, status=st)
        call check(st == MILLPOND_ERR_TIMEOUT, 'the commit waits for the providers')
        call millpond_service_ready(new)
        do while (.not. retiring)
            call millpond_service_retiring(old, retiring)
        end do
        call millpond_service_emptied(old)
        call millpond_service_wait_stop(old, retired)
        call finish()
        call millpond_lookup(store, 'viz', names)
        call check(retired .and. named(names, 'new|'), 'the second provider')
        call millpond_service_close(old)
        call millpond_service_close(new)
    end subroutine

    ! With one server and one standby running. It prints the node and the process that take over.
    subroutine replace_the_server()
        type(millpond_text), allocatable :: up(:), standby(:)
        character(:), allocatable :: node
        integer :: pid
        call millpond_open('out', store)
        call millpond_servers(store, names)
        call millpond_servers(store, up, 'up')
        call millpond_servers(store, standby, 'standby')
        call check(size(names) == 2 .and. size(up) == 1 .and. size(standby) == 1, 'two servers')
        call millpond_server_info(store, standby(1)%text, pid, node)
        call millpond_transaction_begin(store, tx)
        call millpond_add_server(tx, standby(1)%text)
        call millpond_retire_server(tx, up(1)%text)
        call finish()
        print '(a, 1x, i0)', node, pid
    end subroutine
end program
