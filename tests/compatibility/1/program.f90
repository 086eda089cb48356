! Written against the first interface. Never change it.
program first_interface
    use, intrinsic :: iso_fortran_env, only: int64, real64
    use millpond
    implicit none
    type(millpond_store) :: store
    type(millpond_stream) :: heat
    type(millpond_table) :: atoms
    type(millpond_file) :: file
    real(real64), target :: T(4, 3)
    real(real64) :: mass
    character(9) :: text
    integer :: step
    logical :: found

    call millpond_open('out', store, options='timeout=60s')
    call millpond_stream_open(store, 'heat', heat)
    call millpond_protect(heat, 'T', T)
    call millpond_resume(heat, step)
    if (step /= 2 .or. nint(T(2, 3)) /= 209) error stop 'the step'
    call millpond_table_open(store, 'atoms', atoms)
    call millpond_table_get(atoms, 2_int64, mass, found)
    if (.not. found .or. nint(mass) /= 20) error stop 'the table'
    call millpond_table_close(atoms)
    call millpond_file_open(store, 'restart.2', 'r', file)
    call millpond_file_pread(file, text, 0)
    if (text /= 'version 2') error stop 'the file'
    call millpond_file_close(file)
    T = T + 100
    call millpond_checkpoint(heat, 3)
    call millpond_close(store)
end program
