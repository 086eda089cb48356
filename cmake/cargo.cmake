# Finds the compilers and runs cargo. Sets `built`, the folder of cargo's results.

find_program(MILLPOND_CARGO cargo DOC "Rust's build tool")
execute_process(COMMAND "${MILLPOND_CARGO}" --version RESULT_VARIABLE failed OUTPUT_VARIABLE found ERROR_VARIABLE found)
file(STRINGS Cargo.toml needed REGEX "^rust-version = ")
string(REGEX MATCH "[0-9.]+" needed "${needed}")
if(failed)
    message(FATAL_ERROR "Millpond is built with cargo, and none runs here. "
                        "Install Rust ${needed} or later, and put cargo on PATH.\n${found}")
endif()
string(REGEX MATCH "[0-9]+\\.[0-9]+" found "${found}")
if(found VERSION_LESS needed)
    message(FATAL_ERROR "Millpond needs Rust ${needed} or later, and ${MILLPOND_CARGO} is version ${found}.")
endif()

# Cargo links with it, and compiles the C parts of its crates.
if(NOT CMAKE_C_COMPILER AND NOT DEFINED ENV{CC})
    find_program(any_c_compiler NAMES cc gcc clang NO_CMAKE_SYSTEM_PATH)
    if(NOT any_c_compiler)
        message(FATAL_ERROR "Millpond needs a C compiler, and there is none on PATH. Install one, or name it in CC.")
    endif()
endif()
enable_language(C)

set(MILLPOND_CARGO_PROFILE "$ENV{CARGO_PROFILE}" CACHE STRING "Cargo's profile; by default dev for a Debug build, else release")
set(profile "${MILLPOND_CARGO_PROFILE}")
if(profile STREQUAL "" AND CMAKE_BUILD_TYPE STREQUAL "Debug")
    set(profile dev)
elseif(profile STREQUAL "")
    set(profile release)
endif()

set(MILLPOND_CARGO_TARGET_DIR "$ENV{CARGO_TARGET_DIR}" CACHE PATH "Where cargo builds; by default in this folder")
if(MILLPOND_CARGO_TARGET_DIR STREQUAL "")
    set(target "${PROJECT_BINARY_DIR}/cargo")
else()
    get_filename_component(target "${MILLPOND_CARGO_TARGET_DIR}" ABSOLUTE)
endif()
string(REGEX REPLACE "^dev$" debug folder "${profile}")
set(built "${target}/${folder}")

# It always runs, since only cargo knows what is stale. Make's job server does not reach it.
add_custom_target(millpond_cargo ALL
    COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS
            "${MILLPOND_CARGO}" build --locked --profile "${profile}" --target-dir "${target}"
            -p millpond-c -p millpond-cli -p millpond-posix -p millpond-rank
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    USES_TERMINAL VERBATIM)
