! Writes arrays for Python to read, and reads arrays that Python wrote; see test_fortran.py.
program arrays
    use checks
    implicit none
    type :: particle
        real(real64) :: x
        integer :: id
    end type
    type(millpond_store) :: store
    type(millpond_stream) :: stream
    type(millpond_writer) :: w
    type(millpond_step) :: step
    ! Each element spells its own indices.
    integer, target :: a(4, 3, 2)
    integer :: i, j, k

    a = reshape([(((100*i + 10*j + k, i=1, 4), j=1, 3), k=1, 2)], shape(a))
    call open_stream(store, stream)
    if (scenario() == 'read') then
        call millpond_step_open(stream, 0, step)
        call read_boxes()
        call read_types()
        call millpond_step_close(step)
    else
        call millpond_write(stream, 0, w)
        if (scenario() == 'types') call write_types()
        if (scenario() == 'layouts') call write_layouts()
        call complete(w)
    end if
    call millpond_close(store)

contains

    subroutine write_types()
        integer(int64), parameter :: wider(3) = [5, 3, 2]
        integer(int64) :: at(3)
        at = 1
        call millpond_put(w, 'int8', int(a/10, int8), wider, at, fill=-7_int8)
        call millpond_put(w, 'int16', int(a/10, int16), wider, at, fill=-7_int16)
        call millpond_put(w, 'int32', a/10, wider, at, fill=-7)
        call millpond_put(w, 'int64', int(a/10, int64), wider, at, fill=-7_int64)
        call millpond_put(w, 'uint8', int(a/10, int8), wider, at, fill=7_int8, as=MILLPOND_U8)
        call millpond_put(w, 'float32', real(a/10, real32), wider, at, fill=-1/3.0_real32)
        call millpond_put(w, 'float64', real(a/10, real64), wider, at, fill=-1/3.0_real64)
        call millpond_put(w, 'complex64', cmplx(a/10, -a, real32), wider, at, fill=(0.5_real32, 2.0_real32))
        call millpond_put(w, 'complex128', cmplx(a/10, -a, real64), wider, at, fill=(0.5_real64, 2.0_real64))
        call millpond_put(w, 'bool', logical(mod(a, 3) == 0, c_bool), wider, at, fill=.true._c_bool)
        call millpond_put(w, 'logical', mod(a, 3) == 0, wider, at, fill=.true.)
    end subroutine

    subroutine write_layouts()
        type(particle) :: particles(3)
        integer :: deep(2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 6)
        integer, allocatable, target :: shifted(:, :, :)
        integer, pointer :: reserved(:, :), scalar
        logical :: flags(4, 3, 2)
        particles = [particle(0.5, 7), particle(1.5, 8), particle(2.5, 9)]
        deep = reshape(a, shape(deep))
        flags = mod(a, 3) == 0
        nullify (reserved, scalar)
        allocate (shifted(0:3, -1:1, 5:6), source=a)
        call millpond_put(w, 'whole   ', a, dims='x, y,z  ')
        call millpond_put(w, 'scalar', a(2, 3, 1))
        call millpond_put(w, 'empty', a(:, 2:1, :))
        call millpond_put(w, 'strided', a(2::2, :, 2))
        call millpond_put(w, 'backwards', a(4:1:-1, 3:1:-2, :))
        call millpond_put(w, 'transposed', transpose(a(:, :, 1)))
        call millpond_put(w, 'picked', a([4, 1], 2, 2))
        call millpond_put(w, 'component', particles%id)
        call millpond_put(w, 'deep', deep(:, :, :, :, :, :, :, :, :, :, :, :, :, :, ::2))
        call millpond_put(w, 'flags', flags(::2, :, 2))
        call millpond_put(w, 'halo', shifted, halo=[1, 1, 0])
        call millpond_put(w, 'blocks', a(:, 2:, :), shape(a, int64), i8([1, 2, 1]))
        call millpond_put(w, 'blocks', a(:, :1, :), shape(a, int64))
        call millpond_append(w, 'appended', a(::3, :, 1), dims='corner,row')
        call millpond_append(w, 'appended', a(::3, 1:1, 2), dims='corner,row')
        call millpond_append(w, 'appended_flags', flags(2, :, 1))
        call millpond_put_nocopy(w, 'nocopy', shifted, halo=[1, 0, 0])
        call millpond_append_nocopy(w, 'append_nocopy', a(:, :, 2))
        call millpond_reserve(w, 'reserved', reserved, i8([4, 3]), i8([4, 4]), i8([1, 2]), fill=-1)
        call check(all(shape(reserved) == [4, 3]), 'the reserved shape')
        reserved = a(:, :, 1)
        call millpond_reserve(w, 'reserved_scalar', scalar, [integer(int64) ::])
        scalar = 5
        call millpond_commit(w)
        call millpond_wait(w, MILLPOND_COPIED)
        shifted = 0
    end subroutine

    subroutine read_boxes()
        type(millpond_text), allocatable :: names(:)
        type(particle) :: particles(4, 1, 1)
        integer(int64), allocatable :: lengths(:), start(:)
        integer :: b(4, 3, 2), element, ndim
        call millpond_variable(step, 'a', element, ndim)
        call millpond_shape(step, 'a', lengths)
        call millpond_dims(step, 'a', names)
        call check(element == MILLPOND_I32 .and. ndim == 3, 'type and rank')
        call check(same(lengths, [4, 3, 2]) .and. named(names, 'x|y|z|'), 'the axes')
        call millpond_of_rank(step, 'part', 0, start, lengths)
        call check(same(start, [3, 2]) .and. same(lengths, [4, 3]), 'the box of rank 0')

        b = 0
        call millpond_read(step, 'a', b)
        call check(all(b == a), 'the whole')
        b = 0
        call millpond_read(step, 'a', b(4:1:-2, ::2, 2:2), start=i8([3, 2, 1]))
        call check(all(b(4:1:-2, ::2, 2) == a(3:, 2:, 1)) .and. count(b /= 0) == 4, 'into a section')
        b = 0
        call millpond_read(step, 'a', b, start=i8([3, 1, 1]), halo=[1, 1, 0])
        call check(all(b(2:3, 2, :) == a(3:, 1, :)) .and. count(b /= 0) == 4, 'inside a halo')
        particles = particle(2, 0)
        call millpond_read(step, 'a', particles%id)
        call check(all(particles%id == a(:, :1, :1)) .and. all(nint(particles%x) == 2), 'into a component')
    end subroutine

    subroutine read_types()
        integer(int8) :: bytes(4)
        integer(int16) :: shorts(4)
        integer(int64) :: longs(4)
        real(real32) :: singles(4)
        real(real64) :: doubles(4)
        complex(real32) :: pairs(4)
        complex(real64) :: wide_pairs(4)
        logical(c_bool) :: bools(4)
        logical :: flags(11)
        integer, parameter :: expected(4) = [0, 1, 2, 3]
        call millpond_read(step, 'int8', bytes)
        call millpond_read(step, 'int16', shorts)
        call millpond_read(step, 'int64', longs)
        call check(all(bytes == expected .and. shorts == expected .and. longs == expected), 'integers')
        bytes = 0
        call millpond_read(step, 'uint8', bytes, as=MILLPOND_U8)
        call check(all(bytes == expected), 'unsigned integers')
        call millpond_read(step, 'float32', singles)
        call millpond_read(step, 'float64', doubles)
        call check(all(nint(singles) == expected .and. nint(doubles) == expected), 'reals')
        call millpond_read(step, 'complex64', pairs)
        call millpond_read(step, 'complex128', wide_pairs)
        call check(all(abs(pairs - singles) < 1e-6 .and. abs(wide_pairs - doubles) < 1e-6), 'complexes')
        call millpond_read(step, 'bool', bools)
        call check(all(logical(bools) .eqv. expected > 0), 'bools')
        flags = .false.
        flags(1) = .true.
        call millpond_read(step, 'bool', flags(::2), halo=[1])
        call check(all(flags .eqv. [(any(i == [1, 5, 7, 9]), i=1, 11)]), 'logicals')
    end subroutine
end program
