# The Fortran targets of find_package(Millpond). A module file suits only the compiler and the MPI that made
# it, so where the installed one does not fit, the project compiles its own.

function(_millpond_compile name source)
    set(sources "${Millpond_PREFIX}/share/millpond/fortran")
    set(modules "${CMAKE_CURRENT_BINARY_DIR}/${name}_modules")
    # The object is named after the source's path, and Ninja's rules do not survive a quote in that.
    set(copy "${CMAKE_CURRENT_BINARY_DIR}/${name}.f90")
    configure_file("${sources}/${source}" "${copy}" COPYONLY)
    add_library(${name} STATIC EXCLUDE_FROM_ALL "${copy}")
    set_target_properties(${name} PROPERTIES
        Fortran_MODULE_DIRECTORY "${modules}" Fortran_FORMAT FREE POSITION_INDEPENDENT_CODE ON)
    target_include_directories(${name} PRIVATE "${sources}" PUBLIC "${modules}")
endfunction()

function(_millpond_add_fortran)
    if(TARGET Millpond::fortran)
        return()
    endif()
    string(REGEX MATCH "^[0-9]+" major "${CMAKE_Fortran_COMPILER_VERSION}")
    if(TARGET millpond_module)
        # Another folder of the project has it.
    elseif(Millpond_FORTRAN_COMPILER STREQUAL "${CMAKE_Fortran_COMPILER_ID} ${major}")
        add_library(millpond_module STATIC IMPORTED GLOBAL)
        set_target_properties(millpond_module PROPERTIES
            IMPORTED_LOCATION "${Millpond_PREFIX}/lib/libmillpond_fortran.a"
            IMPORTED_LINK_INTERFACE_LANGUAGES Fortran
            INTERFACE_INCLUDE_DIRECTORIES "${Millpond_PREFIX}/include/millpond-fortran")
    else()
        _millpond_compile(millpond_module millpond.f90)
    endif()
    foreach(kind "" _static)
        # The module calls the C library, which the linker must therefore meet again after it.
        get_target_property(library Millpond::millpond${kind} IMPORTED_LOCATION)
        get_property(needs TARGET Millpond::millpond${kind} PROPERTY INTERFACE_LINK_LIBRARIES)
        set_property(TARGET Millpond::millpond${kind}
                     PROPERTY INTERFACE_LINK_LIBRARIES millpond_module "${library}" ${needs})
        add_library(Millpond::fortran${kind} INTERFACE IMPORTED)
        set_property(TARGET Millpond::fortran${kind} PROPERTY INTERFACE_LINK_LIBRARIES Millpond::millpond${kind})
    endforeach()
endfunction()

function(_millpond_add_fortran_mpi)
    if(TARGET Millpond::fortran_mpi)
        return()
    endif()
    _millpond_add_fortran()
    if(NOT TARGET millpond_mpi_module)
        _millpond_compile(millpond_mpi_module millpond_mpi.f90)
        target_link_libraries(millpond_mpi_module PUBLIC millpond_module MPI::MPI_Fortran)
    endif()
    foreach(kind "" _static)
        add_library(Millpond::fortran_mpi${kind} INTERFACE IMPORTED)
        set_property(TARGET Millpond::fortran_mpi${kind}
                     PROPERTY INTERFACE_LINK_LIBRARIES millpond_mpi_module Millpond::millpond${kind})
    endforeach()
endfunction()
