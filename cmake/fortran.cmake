# Compiles the Fortran module. Sets `fortran_compiler` to the one that can read the result, or to nothing.

set(MILLPOND_FORTRAN AUTO CACHE STRING "Compile the Fortran module: ON, OFF, or AUTO if a compiler can")
option(MILLPOND_WERROR "Hold the Fortran module to the standard, and make gfortran's warnings errors" OFF)
string(TOUPPER "${MILLPOND_FORTRAN}" wanted)
set(fortran_compiler "")
if(NOT wanted)
    return()
endif()

include(CheckLanguage)
include(CheckSourceCompiles)
check_language(Fortran)
if(CMAKE_Fortran_COMPILER)
    enable_language(Fortran)
    check_source_compiles(Fortran [[
program probe
contains
    subroutine inner(numbers, anything)
        integer :: numbers(..)
        type(*) :: anything(..)
        select rank (numbers)
        rank default
            error stop repeat('x', rank(anything))
        end select
    end subroutine
end program
]] MILLPOND_HAS_FORTRAN_2018 SRC_EXT f90)
    set(lack "${CMAKE_Fortran_COMPILER} does not know Fortran 2018")
elseif(DEFINED ENV{FC})
    message(FATAL_ERROR "FC names $ENV{FC}, which is not a Fortran compiler that works.")
else()
    set(lack "There is no Fortran compiler on PATH")
endif()

if(NOT MILLPOND_HAS_FORTRAN_2018)
    # The next configuration looks again.
    unset(MILLPOND_HAS_FORTRAN_2018 CACHE)
    if(NOT CMAKE_Fortran_COMPILER)
        unset(CMAKE_Fortran_COMPILER CACHE)
    endif()
    if(NOT wanted STREQUAL "AUTO")
        message(FATAL_ERROR "${lack}. Name one in FC, "
                            "or do without: `make install FC=`, or -DMILLPOND_FORTRAN=OFF.")
    endif()
    message(NOTICE "${lack}, so the Fortran module is installed as source only. FC names a compiler.")
    return()
endif()

string(REGEX MATCH "^[0-9]+" major "${CMAKE_Fortran_COMPILER_VERSION}")
set(fortran_compiler "${CMAKE_Fortran_COMPILER_ID} ${major}")

add_library(millpond_fortran STATIC bindings/fortran/millpond.f90)
set_target_properties(millpond_fortran PROPERTIES Fortran_MODULE_DIRECTORY modules POSITION_INDEPENDENT_CODE ON)
# Ninja compiles a preprocessed copy, which lies away from the files that it includes.
target_include_directories(millpond_fortran PRIVATE bindings/fortran)
if(MILLPOND_WERROR AND CMAKE_Fortran_COMPILER_ID STREQUAL "GNU")
    target_compile_options(millpond_fortran PRIVATE -std=f2018 -Wall -Wextra -Werror)
endif()
