! One module for each element type. Fortran has no templates, so each makes `x` and `fill` of its type by
! an implicit statement, and includes the same procedures. `point` and `locate` declare their own, as
! gfortran 12 cannot select the rank of an array that is typed implicitly.

module millpond_m_bool
    use millpond_m_transfers
    implicit logical(c_bool) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_BOOL
    include 'typed.inc'
    subroutine point(x, address, lengths)
        logical(c_bool), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        logical(c_bool), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_int8
    use millpond_m_transfers
    implicit integer(int8) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_I8
    include 'typed.inc'
    subroutine point(x, address, lengths)
        integer(int8), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        integer(int8), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_int16
    use millpond_m_transfers
    implicit integer(int16) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_I16
    include 'typed.inc'
    subroutine point(x, address, lengths)
        integer(int16), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        integer(int16), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_int32
    use millpond_m_transfers
    implicit integer(int32) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_I32
    include 'typed.inc'
    subroutine point(x, address, lengths)
        integer(int32), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        integer(int32), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_int64
    use millpond_m_transfers
    implicit integer(int64) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_I64
    include 'typed.inc'
    subroutine point(x, address, lengths)
        integer(int64), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        integer(int64), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_real32
    use millpond_m_transfers
    implicit real(real32) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_F32
    include 'typed.inc'
    subroutine point(x, address, lengths)
        real(real32), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        real(real32), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_real64
    use millpond_m_transfers
    implicit real(real64) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_F64
    include 'typed.inc'
    subroutine point(x, address, lengths)
        real(real64), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        real(real64), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_complex32
    use millpond_m_transfers
    implicit complex(real32) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_C64
    include 'typed.inc'
    subroutine point(x, address, lengths)
        complex(real32), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        complex(real32), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module

module millpond_m_complex64
    use millpond_m_transfers
    implicit complex(real64) (f, x)
    integer, parameter :: ELEMENT = MILLPOND_C128
    include 'typed.inc'
    subroutine point(x, address, lengths)
        complex(real64), pointer, intent(inout) :: x(..)
        include 'point.inc'
    end subroutine
    function locate(x, offsets) result(address)
        complex(real64), target, intent(in) :: x(..)
        include 'locate.inc'
    end function
end module
