! Unformatted I/O, sequential, direct and stream: `write` makes three files, and `read` prints what they hold.
program records
    implicit none
    character(5) :: task
    real(8) :: field(50000)
    integer :: unit, i, step, status

    call get_command_argument(1, task)
    if (task == "write") then
        open (newunit=unit, file="sequential.dat", form="unformatted", status="replace")
        do step = 1, 4
            field = [(step*1d6 + i, i=1, size(field))]
            write (unit) step, field
        end do
        ! A write in the middle of a sequential file ends it there.
        backspace (unit)
        backspace (unit)
        write (unit) 7, -field
        close (unit)
        open (newunit=unit, file="sequential.dat", form="unformatted", status="old", position="append")
        write (unit) 8, field
        close (unit)

        open (newunit=unit, file="direct.dat", form="unformatted", access="direct", recl=8000, status="new")
        do step = 9, 1, -2
            write (unit, rec=step) step*field(:1000)
        end do
        close (unit)

        open (newunit=unit, file="stream.dat", form="unformatted", access="stream")
        write (unit) 0, field
        write (unit, pos=1) size(field)
        close (unit)
        open (newunit=unit, file="scratch.dat", form="unformatted")
        write (unit) field
        close (unit, status="delete")
    else
        open (newunit=unit, file="sequential.dat", form="unformatted", status="old", action="read")
        do
            read (unit, iostat=status) step, field
            if (is_iostat_end(status)) exit
            if (status /= 0) error stop "a record is damaged"
            print *, step, sum(field)
        end do
        open (newunit=unit, file="direct.dat", form="unformatted", access="direct", recl=8000, status="old")
        do step = 1, 9
            read (unit, rec=step) field(:1000)
            print *, sum(field(:1000))
        end do
        open (newunit=unit, file="stream.dat", form="unformatted", access="stream", status="old")
        read (unit) step, field
        inquire (file="stream.dat", size=i)
        print *, step, sum(field), i
    end if
end program
