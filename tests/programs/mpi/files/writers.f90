program writers
  use mpi
  implicit none
  integer :: rank, error, step, steps, life, deaths(9), total, log, binary, scratch, unit, echo
  character(32) :: word, own
  logical :: found

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call get_command_argument(1, word)
  read (word, *) steps
  deaths = 0
  life = 1
  call get_environment_variable('DEATHS', word)
  read (word, *, iostat=error) deaths
  call get_environment_variable('MILLPOND_REPLAY_LIFE', word)
  read (word, *, iostat=error) life
  write (own, '(".", i0)') rank

  open (newunit=log, file='log'//own, position='append')
  open (newunit=binary, file='binary'//own, form='unformatted', status='new')
  open (newunit=scratch, status='scratch', form='unformatted', access='direct', recl=4)
  do step = 1, steps
    total = 0
    inquire (file='total'//own, exist=found)
    if (found) then
      open (newunit=unit, file='total'//own, status='old')
      read (unit, *) total
      close (unit, status='delete')
    end if
    open (newunit=unit, file='new'//own, status='replace')
    write (unit, *) total + step
    close (unit)
    call rename('new'//own, 'total'//own)

    write (scratch, rec=step) total
    flush (scratch)
    read (scratch, rec=(step + 1)/2) echo
    write (log, *) step, total, echo
    if (mod(step, 2) == 0) flush (log)
    write (binary) spread(step, 1, 20000)
    open (newunit=unit, file='reopened'//own, position='append')
    write (unit, *) step
    close (unit)

    if (rank == 0 .and. step == deaths(life)) call kill(getpid(), 9)
    call MPI_Barrier(MPI_COMM_WORLD, error)
  end do
  call MPI_Finalize(error)
end program
