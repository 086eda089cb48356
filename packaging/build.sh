#!/bin/sh
# `make c`: configures the CMake build in $CMAKE_FOLDER, and runs it.
set -eu

if ! command -v cmake >/dev/null; then
    echo "make: Millpond's libraries are built with CMake 3.20 or later, which is not on PATH" >&2
    exit 1
fi
if ! cargo=$(command -v "$CARGO"); then
    echo "make: Millpond is built with cargo, and there is no program $CARGO; install Rust first" >&2
    exit 1
fi

# CMake keeps the first folder and compilers that it sees, so others need a new start. An unset FC changes nothing.
chosen=$CMAKE_FOLDER/chosen
if [ "$(cat "$chosen/source" 2>/dev/null)" != "$PWD" ] ||
    { [ -n "${FC+set}" ] && [ "$(cat "$chosen/fc" 2>/dev/null)" != "FC=$FC" ]; }; then
    rm -rf "$CMAKE_FOLDER"
    mkdir -p "$chosen"
    printf '%s\n' "$PWD" >"$chosen/source"
    printf '%s\n' "${FC+FC=$FC}" >"$chosen/fc"
fi
case $(cat "$chosen/fc") in
    "") fortran=AUTO ;;
    FC=) fortran=OFF ;;
    *) fortran=ON ;;
esac
case $CARGO_PROFILE in
    dev) werror=ON ;;
    *) werror=OFF ;;
esac

# The outer make's variables and options mean nothing to the inner one.
unset MAKEFLAGS MFLAGS MAKELEVEL
cmake -S . -B "$CMAKE_FOLDER" --log-level=NOTICE -DMILLPOND_CARGO="$cargo" \
    -DMILLPOND_CARGO_PROFILE="$CARGO_PROFILE" -DMILLPOND_CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}" \
    -DMILLPOND_FORTRAN=$fortran -DMILLPOND_WERROR=$werror
cmake --build "$CMAKE_FOLDER" --parallel 2
