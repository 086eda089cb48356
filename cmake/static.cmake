# The static library, and `static_needs`, the system's libraries that a program must link after it.

set(static_needs pthread dl m rt util)
list(TRANSFORM static_needs PREPEND -l OUTPUT_VARIABLE static_flags)
list(JOIN static_flags " " static_flags)

add_custom_target(millpond_static ALL
    COMMAND sh "${PROJECT_SOURCE_DIR}/cmake/seal-archive.sh" "${built}/libmillpond_c.a" libmillpond.a
    VERBATIM)
add_dependencies(millpond_static millpond_cargo)
