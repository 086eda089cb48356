# What goes where. The command finds its libraries in ../lib and ../share, so the layout is fixed.

set(soname libmillpond.so.${PROJECT_VERSION_MAJOR})
set(shared libmillpond.so.${PROJECT_VERSION})
file(CREATE_LINK ${shared} "${PROJECT_BINARY_DIR}/${soname}" SYMBOLIC)
file(CREATE_LINK ${soname} "${PROJECT_BINARY_DIR}/libmillpond.so" SYMBOLIC)

set(MILLPOND_MPICC AUTO CACHE STRING "Compiles the MPI layer at installation: a program, OFF, or AUTO")
configure_file(cmake/installing.cmake.in installing.cmake @ONLY)
install(SCRIPT "${PROJECT_BINARY_DIR}/installing.cmake")
install(CODE "remove_earlier_parts()")

install(PROGRAMS "${built}/millpond" DESTINATION bin)
install(PROGRAMS "${built}/libmillpond_c.so" DESTINATION lib RENAME ${shared})
install(PROGRAMS "${built}/libmillpond_posix.so" "${built}/libmillpond_rank.so" DESTINATION lib)
foreach(name ${soname} libmillpond.so libmillpond.a)
    install(FILES "${PROJECT_BINARY_DIR}/${name}" DESTINATION lib)
endforeach()
install(DIRECTORY bindings/c/include/ DESTINATION include)
install(FILES LICENSE DESTINATION share/millpond)

# As source too, for other compilers and other MPIs than those at hand.
install(DIRECTORY bindings/fortran preload/mpi DESTINATION share/millpond)
install(CODE "build_mpi_layer()")
if(fortran_compiler)
    install(TARGETS millpond_fortran ARCHIVE DESTINATION lib)
    install(DIRECTORY "${PROJECT_BINARY_DIR}/modules/" DESTINATION include/millpond-fortran)
endif()

include(CMakePackageConfigHelpers)
configure_file(cmake/MillpondConfig.cmake.in MillpondConfig.cmake @ONLY)
write_basic_package_version_file(MillpondConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/MillpondConfig.cmake" "${PROJECT_BINARY_DIR}/MillpondConfigVersion.cmake"
              cmake/MillpondFortran.cmake
        DESTINATION lib/cmake/Millpond)

install(CODE "write_pkg_config_files()")
