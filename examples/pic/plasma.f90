! Electrons on a periodic line with a fixed background of ions, in units of the plasma frequency.
! The ranks share the particles, and each has the whole field.
module plasma
    use, intrinsic :: iso_fortran_env, only: int64, real64
    use mpi_f08
    implicit none
    private
    public :: CELLS, SPEEDS, DT, DX, LENGTH, SPEED_MAX, load, solve, push, kinetic_energy, phase_space

    integer, parameter :: CELLS = 64, SPEEDS = 48
    real(real64), parameter :: PI = acos(-1.0_real64), DT = 0.1_real64, SPEED_MAX = 3
    ! One wavelength of the mode that grows fastest between beams at speeds of +1 and -1.
    real(real64), parameter :: LENGTH = 2*PI/sqrt(3/8.0_real64), DX = LENGTH/CELLS
    ! Charge is summed as integers. The sum is then exact, so the run does not depend on the rank count.
    integer(int64), parameter :: UNIT_CHARGE = 2_int64**30

contains

    ! Two even beams, slightly rippled. A particle is a column: its position and its velocity.
    subroutine load(particles, ids, total)
        real(real64), intent(out) :: particles(:, :)
        integer(int64), intent(in) :: ids(:), total
        real(real64) :: x
        integer :: p
        do p = 1, size(ids)
            x = LENGTH*(real(ids(p), real64) - 0.5_real64)/real(total, real64)
            particles(1, p) = x + 1e-4_real64*sin(2*PI*x/LENGTH)
            particles(2, p) = merge(1, -1, mod(ids(p), 2_int64) == 0)
        end do
    end subroutine

    ! The grid points on either side of x, and the share of the right one.
    pure subroutine locate(x, left, right, share)
        real(real64), intent(in) :: x
        integer, intent(out) :: left, right
        real(real64), intent(out) :: share
        share = x/DX - floor(x/DX)
        left = modulo(floor(x/DX), CELLS) + 1
        right = modulo(left, CELLS) + 1
    end subroutine

    ! Collective. Deposits the charge and integrates Gauss's law.
    subroutine solve(particles, field)
        real(real64), intent(in) :: particles(:, :)
        real(real64), intent(out) :: field(CELLS)
        integer(int64) :: charge(CELLS), part
        real(real64) :: density(CELLS), share
        integer :: p, left, right, i
        charge = 0
        do p = 1, size(particles, 2)
            call locate(particles(1, p), left, right, share)
            part = int(share*UNIT_CHARGE, int64)
            charge(left) = charge(left) + UNIT_CHARGE - part
            charge(right) = charge(right) + part
        end do
        call MPI_Allreduce(MPI_IN_PLACE, charge, CELLS, MPI_INTEGER8, MPI_SUM, MPI_COMM_WORLD)
        density = 1 - CELLS*real(charge, real64)/real(sum(charge), real64)
        field(1) = 0
        do i = 2, CELLS
            field(i) = field(i - 1) + DX*(density(i - 1) + density(i))/2
        end do
        field = field - sum(field)/CELLS
    end subroutine

    ! One leapfrog step.
    subroutine push(particles, field)
        real(real64), intent(inout) :: particles(:, :)
        real(real64), intent(in) :: field(CELLS)
        real(real64) :: share
        integer :: p, left, right
        do p = 1, size(particles, 2)
            call locate(particles(1, p), left, right, share)
            particles(2, p) = particles(2, p) - DT*((1 - share)*field(left) + share*field(right))
            particles(1, p) = modulo(particles(1, p) + DT*particles(2, p), LENGTH)
        end do
    end subroutine

    ! Collective.
    real(real64) function kinetic_energy(particles, total)
        real(real64), intent(in) :: particles(:, :)
        integer(int64), intent(in) :: total
        real(real64) :: own
        own = LENGTH*sum(particles(2, :)**2)/(2*real(total, real64))
        call MPI_Allreduce(own, kinetic_energy, 1, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD)
    end function

    ! Collective. Counts the particles by position and velocity.
    subroutine phase_space(particles, counts)
        real(real64), intent(in) :: particles(:, :)
        integer, intent(out) :: counts(CELLS, SPEEDS)
        integer :: p, i, j
        counts = 0
        do p = 1, size(particles, 2)
            i = modulo(floor(particles(1, p)/DX), CELLS) + 1
            j = min(max(floor((particles(2, p)/SPEED_MAX + 1)*SPEEDS/2) + 1, 1), SPEEDS)
            counts(i, j) = counts(i, j) + 1
        end do
        call MPI_Allreduce(MPI_IN_PLACE, counts, size(counts), MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD)
    end subroutine
end module
