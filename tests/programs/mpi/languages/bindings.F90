! The same calls through mpif.h, `use mpi` (-DUSE_MPI) and `use mpi_f08` (-DUSE_F08).
#ifdef USE_F08
#define BINDING use mpi_f08; implicit none
#define HANDLE(kind) type(kind)
#define STATUS(name) type(MPI_Status) :: name
#define STATUSES(name, count) type(MPI_Status) :: name(count)
#define FIELD(status, name) status%name
#define FIELD_OF(statuses, index, name) statuses(index)%name
#else
#ifdef USE_MPI
#define BINDING use mpi; implicit none
#else
#define BINDING implicit none
#endif
#define HANDLE(kind) integer
#define STATUS(name) integer :: name(MPI_STATUS_SIZE)
#define STATUSES(name, count) integer :: name(MPI_STATUS_SIZE, count)
#define FIELD(status, name) status(name)
#define FIELD_OF(statuses, index, name) statuses(name, index)
#endif
#define CHECK(condition) call check(condition, __LINE__)

module parts
    BINDING
#if !defined(USE_F08) && !defined(USE_MPI)
    include 'mpif.h'
#endif
    integer :: rank, ranks, next, previous, e

contains

    subroutine check(condition, line)
        logical, intent(in) :: condition
        integer, intent(in) :: line
        if (condition) return
        print '(a, i0, a, i0)', 'rank ', rank, ' failed at line ', line
        call MPI_Abort(MPI_COMM_WORLD, 3, e)
    end subroutine

    subroutine passed(name)
        character(*), intent(in) :: name
        if (rank == 0) print '(a)', name
    end subroutine

    subroutine point_to_point()
        integer, asynchronous :: got(3), sent(3)
        integer :: count, which, round
        logical :: done
        HANDLE(MPI_Request) :: requests(2)
        HANDLE(MPI_Message) :: message
        STATUS(status)
        STATUSES(statuses, 2)
        sent = rank
        call MPI_Sendrecv(sent, 2, MPI_INTEGER, next, 5, got, 3, MPI_INTEGER, MPI_ANY_SOURCE, 5, &
                          MPI_COMM_WORLD, status, e)
        call MPI_Get_count(status, MPI_INTEGER, count, e)
        CHECK(count == 2 .and. FIELD(status, MPI_SOURCE) == previous .and. got(2) == previous)

        call MPI_Irecv(got, 3, MPI_INTEGER, previous, MPI_ANY_TAG, MPI_COMM_WORLD, requests(1), e)
        call MPI_Issend(sent, 3, MPI_INTEGER, next, 6, MPI_COMM_WORLD, requests(2), e)
        call MPI_Waitall(2, requests, statuses, e)
        CHECK(FIELD_OF(statuses, 1, MPI_TAG) == 6 .and. requests(1) == MPI_REQUEST_NULL .and. got(3) == previous)

        call MPI_Recv_init(got, 1, MPI_INTEGER, previous, 7, MPI_COMM_WORLD, requests(1), e)
        call MPI_Send_init(sent, 1, MPI_INTEGER, next, 7, MPI_COMM_WORLD, requests(2), e)
        do round = 1, 2
            sent(1) = round
            call MPI_Startall(2, requests, e)
            call MPI_Waitany(2, requests, which, MPI_STATUS_IGNORE, e)
            done = .false.
            do while (.not. done)
                call MPI_Testall(2, requests, done, MPI_STATUSES_IGNORE, e)
            end do
            CHECK(got(1) == round)
        end do
        call MPI_Request_free(requests(1), e)
        call MPI_Request_free(requests(2), e)

        call MPI_Isend(sent, 3, MPI_INTEGER, next, 8, MPI_COMM_WORLD, requests(1), e)
        call MPI_Mprobe(MPI_ANY_SOURCE, 8, MPI_COMM_WORLD, message, status, e)
        call MPI_Mrecv(got, 3, MPI_INTEGER, message, status, e)
        call MPI_Wait(requests(1), MPI_STATUS_IGNORE, e)
        CHECK(FIELD(status, MPI_SOURCE) == previous .and. message == MPI_MESSAGE_NULL)
        call passed('point to point')
    end subroutine

    ! Appends the digits of `right` to those of `left`, which does not commute.
#ifdef USE_F08
    subroutine append(left_address, right_address, length, datatype)
        use, intrinsic :: iso_c_binding
        type(c_ptr), value :: left_address, right_address
        integer :: length
        integer, pointer :: left(:), right(:)
#else
    subroutine append(left, right, length, datatype)
        integer :: length, left(length), right(length)
#endif
        HANDLE(MPI_Datatype) :: datatype
#ifdef USE_F08
        call c_f_pointer(left_address, left, [length])
        call c_f_pointer(right_address, right, [length])
#endif
        CHECK(datatype == MPI_INTEGER)
        right = left * 10**(1 + int(log10(right + 0.5))) + right
    end subroutine

    subroutine collectives()
        integer, asynchronous :: all(ranks), each(ranks), one(1), digits(1)
        integer :: ones(ranks), places(ranks), i
        double precision :: sums(2)
        HANDLE(MPI_Op) :: op
        HANDLE(MPI_Request) :: request
        HANDLE(MPI_Datatype) :: types(ranks)
        sums = [1d0, dble(rank)]
        call MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, e)
        CHECK(nint(sums(1)) == ranks .and. nint(sums(2)) == ranks * (ranks - 1) / 2)
        all(rank + 1) = rank
        call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, 1, MPI_INTEGER, MPI_COMM_WORLD, e)
        CHECK(all(ranks) == ranks - 1 .and. all(1) == 0)

        call MPI_Op_create(append, .false., op, e)
        one = rank + 1
        call MPI_Iallreduce(one, digits, 1, MPI_INTEGER, op, MPI_COMM_WORLD, request, e)
        call MPI_Wait(request, MPI_STATUS_IGNORE, e)
        CHECK(digits(1) == 123456789 / 10**(9 - ranks))
        call MPI_Op_free(op, e)

        ! The bindings of these convert arrays whose length is the communicator's size.
        ones = 1
        types = MPI_INTEGER
        places = [(ranks - i, i = 1, ranks)]
        all = [(100 * rank + ranks - i, i = 1, ranks)]
        do i = 1, 4
            each = -1
            request = MPI_REQUEST_NULL
            if (i == 3) places = 4 * places
            if (i == 1) call MPI_Alltoallv(all, ones, places, MPI_INTEGER, each, ones, places, MPI_INTEGER, &
                                           MPI_COMM_WORLD, e)
            if (i == 2) call MPI_Ialltoallv(all, ones, places, MPI_INTEGER, each, ones, places, MPI_INTEGER, &
                                            MPI_COMM_WORLD, request, e)
            if (i == 3) call MPI_Alltoallw(all, ones, places, types, each, ones, places, types, MPI_COMM_WORLD, e)
            if (i == 4) call MPI_Ialltoallw(all, ones, places, types, each, ones, places, types, MPI_COMM_WORLD, &
                                            request, e)
            call MPI_Wait(request, MPI_STATUS_IGNORE, e)
            CHECK(each(1) == 100 * (ranks - 1) + rank .and. each(ranks) == rank)
        end do
        call passed('collectives')
    end subroutine

    subroutine communicators()
        integer :: members, place, key, below, above, got(2), ones(2), sent(2)
        integer(MPI_ADDRESS_KIND) :: value, extra, places(2)
        logical :: found
        HANDLE(MPI_Comm) :: half, copy, line, ring
        HANDLE(MPI_Group) :: group
        HANDLE(MPI_Datatype) :: types(2)
        call MPI_Comm_split(MPI_COMM_WORLD, mod(rank, 2), -rank, half, e)
        call MPI_Comm_group(half, group, e)
        call MPI_Group_size(group, members, e)
        call MPI_Comm_rank(half, place, e)
        CHECK(members == (ranks + 1 - mod(rank, 2)) / 2 .and. place == members - 1 - rank / 2)
        call MPI_Group_free(group, e)

        extra = 0
        value = 42
        call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, key, extra, e)
        call MPI_Comm_set_attr(half, key, value, e)
        call MPI_Comm_dup(half, copy, e)
        value = 0
        call MPI_Comm_get_attr(copy, key, value, found, e)
        CHECK(found .and. value == 42)
        call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, found, e)
        CHECK(found .and. value >= 32767)
        call MPI_Comm_free(copy, e)
        call MPI_Comm_free(half, e)
        CHECK(half == MPI_COMM_NULL)

        call MPI_Cart_create(MPI_COMM_WORLD, 1, [ranks], [.false.], .false., line, e)
        call MPI_Cart_shift(line, 0, 1, below, above, e)
        CHECK(above == merge(MPI_PROC_NULL, next, next == 0))
        call MPI_Comm_free(line, e)

        ones = 1
        types = MPI_INTEGER
        places = [0, 4]
        sent = rank
        call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 2, [previous, next], ones, 2, [previous, next], ones, &
                                            MPI_INFO_NULL, .false., ring, e)
        call MPI_Neighbor_alltoallw(sent, ones, places, types, got, ones, places, types, ring, e)
        CHECK(got(1) == previous .and. got(2) == next)
        call MPI_Comm_free(ring, e)
        call passed('communicators')
    end subroutine

    subroutine files()
        integer :: one(1), count
        integer(MPI_OFFSET_KIND) :: offset
        HANDLE(MPI_File) :: file
        STATUS(status)
        call MPI_File_open(MPI_COMM_WORLD, 'ranks', MPI_MODE_RDWR + MPI_MODE_CREATE + MPI_MODE_DELETE_ON_CLOSE, &
                           MPI_INFO_NULL, file, e)
        CHECK(e == MPI_SUCCESS)
        offset = 0
        call MPI_File_set_view(file, offset, MPI_INTEGER, MPI_INTEGER, 'native', MPI_INFO_NULL, e)
        offset = rank
        one = rank
        call MPI_File_write_at_all(file, offset, one, 1, MPI_INTEGER, MPI_STATUS_IGNORE, e)
        call MPI_File_sync(file, e)
        call MPI_Barrier(MPI_COMM_WORLD, e)
        offset = next
        call MPI_File_read_at(file, offset, one, 1, MPI_INTEGER, status, e)
        call MPI_Get_count(status, MPI_INTEGER, count, e)
        CHECK(count == 1 .and. one(1) == next)
        call MPI_File_close(file, e)
        CHECK(file == MPI_FILE_NULL)
        call passed('files')
    end subroutine

    ! With DIE_1 in the environment rank 1 is killed once, between telling rank 0 the same readings twice.
    subroutine ambient()
        double precision :: readings(4), again(4)
        integer :: unset
        character :: life
        integer(8) :: ticks
        readings(1) = MPI_Wtime()
        call cpu_time(readings(2))
        call random_number(readings(3))
        call system_clock(ticks)
        readings(4) = dble(ticks)
        again = readings
        call MPI_Bcast(readings, 4, MPI_DOUBLE_PRECISION, min(1, ranks - 1), MPI_COMM_WORLD, e)
        call get_environment_variable('DIE_1', status=unset)
        if (rank == 1 .and. unset == 0) then
            call get_environment_variable('MILLPOND_REPLAY_LIFE', life)
            if (life == '1') call kill(getpid(), 9)
        end if
        call MPI_Bcast(again, 4, MPI_DOUBLE_PRECISION, min(1, ranks - 1), MPI_COMM_WORLD, e)
        CHECK(maxval(abs(again - readings)) <= 0)
        call passed('ambient')
    end subroutine
end module

program bindings
    use parts
    call MPI_Init(e)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, e)
    next = mod(rank + 1, ranks)
    previous = mod(rank + ranks - 1, ranks)
    call point_to_point()
    call collectives()
    call communicators()
    call files()
    call ambient()
    call MPI_Finalize(e)
end program
