# Builds and installs the C library, the Fortran module, the preload libraries and the command.
# docs/install.md describes the options.
cmake_minimum_required(VERSION 3.20...3.31)

file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)

if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_CURRENT_BINARY_DIR)
    message(FATAL_ERROR "A build in this folder would overwrite the Makefile. "
                        "Remove CMakeCache.txt and CMakeFiles, and use: cmake -B build/cmake")
endif()

project(Millpond VERSION ${version} DESCRIPTION "A transactional burst buffer that starts with the job" LANGUAGES NONE)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug also chooses cargo's dev profile" FORCE)
endif()

include(cmake/cargo.cmake)
include(cmake/static.cmake)
include(cmake/fortran.cmake)
include(cmake/install.cmake)
