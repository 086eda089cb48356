#!/bin/sh
# `make install`: installs what `make c` built under $DESTDIR$PREFIX.
set -eu

refuse() {
    printf 'make install: %s\n' "$1" >&2
    exit 1
}

case $PREFIX in
    "") prefix=/ ;;
    /*) prefix=$PREFIX ;;
    "~" | "~/"*) prefix=$HOME${PREFIX#"~"} ;;
    *) prefix=$PWD/$PREFIX ;;
esac
case $DESTDIR$prefix in
    *[\\\;]*) refuse "CMake cannot install in $DESTDIR$prefix, which has a semicolon or a backslash" ;;
esac
[ -f "$CMAKE_FOLDER/libmillpond.a" ] ||
    refuse "nothing is built, and cargo is not on PATH; install Rust and run 'make c' first"

# sudo's PATH may lack cmake too.
cmake=$(sed -n 's/^CMAKE_COMMAND:INTERNAL=//p' "$CMAKE_FOLDER/CMakeCache.txt")
# One that root wrote would stop its owner's next installation.
rm -f "$CMAKE_FOLDER/install_manifest.txt"
# Whoever installs, all may read.
umask 022
CMAKE_INSTALL_ALWAYS=1 "$cmake" --install "$CMAKE_FOLDER" --prefix "${prefix%/}/" >/dev/null
printf 'Installed Millpond under %s. CMAKE_PREFIX_PATH takes %s, and PKG_CONFIG_PATH its lib/pkgconfig.\n' \
    "$DESTDIR$prefix" "$prefix"
