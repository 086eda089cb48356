! One module for each type of a table's values or a file's data.
! As in elements.inc, implicit statements type `x` and `expect`.

module millpond_m_bool_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit logical(c_bool) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_logical_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit logical (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_int8_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit integer(int8) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_int16_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit integer(int16) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_int32_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit integer(int32) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_int64_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit integer(int64) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_real32_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit real(real32) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_real64_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit real(real64) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_complex32_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit complex(real32) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_complex64_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit complex(real64) (e, x)
    logical, parameter :: IS_TEXT = .false.
    include 'value_arrays.inc'
end module

module millpond_m_character_values
    use millpond_m_values
    use millpond_m_files, only: write_file, read_file
    implicit character(*) (e, x)
    logical, parameter :: IS_TEXT = .true.
    include 'value_arrays.inc'
end module
