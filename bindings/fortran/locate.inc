! The body of each element type's `locate`, which gives the address of the element at these offsets from
! the first. It asks for the lower bounds, which gfortran 12 does not reset to 1 here.
integer(int64), intent(in) :: offsets(:)
type(c_ptr) :: address
integer(int64) :: i(size(offsets))
address = c_null_ptr
select rank (x)
rank (0)
    address = c_loc(x)
rank (1)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1)))
rank (2)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2)))
rank (3)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3)))
rank (4)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4)))
rank (5)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5)))
rank (6)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6)))
rank (7)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
rank (8)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
rank (9)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
rank (10)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
rank (11)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), &
                      i(11)))
rank (12)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), &
                      i(11), i(12)))
rank (13)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), &
                      i(11), i(12), i(13)))
rank (14)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), &
                      i(11), i(12), i(13), i(14)))
rank (15)
    i = lbound(x, kind=int64) + offsets
    address = c_loc(x(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), &
                      i(11), i(12), i(13), i(14), i(15)))
end select
