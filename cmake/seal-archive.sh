#!/bin/sh
# seal-archive.sh FROM TO: makes cargo's archive into one object that shows only the header's functions.
# Its SQLite and Rust's runtime would else collide with those of the program.
set -eu

[ -z "$(find "$2" -newer "$1" -newer "$0" 2>/dev/null)" ] || exit 0

roots=$(sed -n 's/.*[ *]\(millpond_[a-z0-9_]*\)(.*/--undefined=\1/p' "$(dirname "$0")/../bindings/c/include/millpond.h")
trap 'rm -f millpond.o "$2.draft"' EXIT
# A section group is merged by its name even when its symbol is local, so the groups are dissolved.
# shellcheck disable=SC2086 # $roots is a list of words
ld --relocatable --gc-sections --force-group-allocation $roots -o millpond.o "$1"
objcopy --wildcard --keep-global-symbol='millpond_*' --remove-section='.llvm*' --strip-debug millpond.o
ar crsD "$2.draft" millpond.o
mv "$2.draft" "$2"
