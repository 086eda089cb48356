! Services and servers.
module millpond_m_services
    use millpond_m_arguments
    use millpond_m_handles
    implicit none
    private
    public :: millpond_service_open, millpond_service_ready, millpond_service_retiring, &
              millpond_service_emptied, millpond_service_wait_stop, millpond_service_close, &
              millpond_lookup, millpond_servers, millpond_server_info

contains

    subroutine millpond_service_open(store, name, address, service, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name, address
        type(millpond_service), intent(out) :: service
        integer, intent(out), optional :: status
        call settle(c_service_open(store%handle, c_text(name), c_text(address), service%handle), status)
    end subroutine

    subroutine millpond_service_ready(service, status)
        type(millpond_service), intent(in) :: service
        integer, intent(out), optional :: status
        call settle(c_service_ready(service%handle), status)
    end subroutine

    subroutine millpond_service_retiring(service, retiring, status)
        type(millpond_service), intent(in) :: service
        logical, intent(out) :: retiring
        integer, intent(out), optional :: status
        integer(c_int) :: flag
        flag = 0
        call settle(c_service_retiring(service%handle, flag), status)
        retiring = flag /= 0
    end subroutine

    subroutine millpond_service_emptied(service, status)
        type(millpond_service), intent(in) :: service
        integer, intent(out), optional :: status
        call settle(c_service_emptied(service%handle), status)
    end subroutine

    subroutine millpond_service_wait_stop(service, stop, timeout, status)
        type(millpond_service), intent(in) :: service
        logical, intent(out) :: stop
        class(*), intent(in), optional :: timeout
        integer, intent(out), optional :: status
        real(real64) :: seconds
        integer(c_int) :: flag
        integer :: code
        code = MILLPOND_OK
        flag = 0
        call take_timeout(timeout, seconds, code)
        if (code == MILLPOND_OK) code = c_service_wait_stop(service%handle, seconds, flag)
        stop = flag /= 0
        call settle(code, status)
    end subroutine

    subroutine millpond_service_close(service, status)
        type(millpond_service), intent(inout) :: service
        integer, intent(out), optional :: status
        call settle(c_service_close(service%handle), status)
        service = millpond_service()
    end subroutine

    subroutine millpond_lookup(store, name, addresses, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: name
        type(millpond_text), allocatable, intent(out) :: addresses(:)
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        call settle(c_lookup(store%handle, c_text(name), list, count), status)
        call adopt_names(list, count, addresses)
    end subroutine

    subroutine millpond_servers(store, ids, state, status)
        type(millpond_store), intent(in) :: store
        type(millpond_text), allocatable, intent(out) :: ids(:)
        character(*), intent(in), optional :: state
        integer, intent(out), optional :: status
        type(c_ptr) :: list
        integer(int64) :: count
        if (present(state)) then
            call settle(c_servers(store%handle, c_text(state), list, count), status)
        else
            call settle(c_servers(store%handle, ids=list, count=count), status)
        end if
        call adopt_names(list, count, ids)
    end subroutine

    subroutine millpond_server_info(store, id, pid, node, status)
        type(millpond_store), intent(in) :: store
        character(*), intent(in) :: id
        integer, intent(out), optional :: pid
        character(:), allocatable, intent(out), optional :: node
        integer, intent(out), optional :: status
        character(:), allocatable :: name
        type(c_ptr) :: text
        integer(int64) :: process
        process = 0
        text = c_null_ptr
        call settle(c_server_info(store%handle, c_text(id), process, text), status)
        call adopt_text(text, name)
        if (present(pid)) pid = int(process)
        if (present(node)) node = name
    end subroutine
end module
