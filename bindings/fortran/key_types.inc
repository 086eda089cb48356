! One module for each type of array that can be a key. As in elements.inc, an implicit statement gives `key`,
! `keys`, `start` and `stop` their type.

! What they all use.
module millpond_m_key_calls
    use millpond_m_arguments
    use millpond_m_handles
    use millpond_m_keys
    use millpond_m_tables
    use millpond_m_indexes
    use millpond_m_records
    implicit none
end module

module millpond_m_int8_keys
    use millpond_m_key_calls
    implicit integer(int8) (k, s)
    character(*), parameter :: FIELD_TYPE = 'bytes'
    include 'key_arrays.inc'
end module

module millpond_m_int32_keys
    use millpond_m_key_calls
    implicit integer(int32) (k, s)
    character(*), parameter :: FIELD_TYPE = 'int32'
    include 'key_arrays.inc'
end module

module millpond_m_int64_keys
    use millpond_m_key_calls
    implicit integer(int64) (k, s)
    character(*), parameter :: FIELD_TYPE = 'int64'
    include 'key_arrays.inc'
end module

module millpond_m_real32_keys
    use millpond_m_key_calls
    implicit real(real32) (k, s)
    character(*), parameter :: FIELD_TYPE = 'float32'
    include 'key_arrays.inc'
end module

module millpond_m_real64_keys
    use millpond_m_key_calls
    implicit real(real64) (k, s)
    character(*), parameter :: FIELD_TYPE = 'float64'
    include 'key_arrays.inc'
end module
