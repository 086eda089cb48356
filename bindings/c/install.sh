#!/bin/sh
# Installs what `make c` built under $DESTDIR$PREFIX. `make install` runs it from the repository's root.
set -eu

case ${CARGO_PROFILE:-release} in
    dev) built=${CARGO_TARGET_DIR:-target}/debug ;;
    *) built=${CARGO_TARGET_DIR:-target}/${CARGO_PROFILE:-release} ;;
esac
for part in libmillpond_c.so libmillpond_posix.so libmillpond_rank.so millpond; do
    if [ ! -f "$built/$part" ]; then
        echo "make install: nothing is built, and cargo is not on PATH; install Rust and run 'make c' first" >&2
        exit 1
    fi
done

case $PREFIX in
    /* | "") prefix=$PREFIX ;;
    "~" | "~/"*) prefix=$HOME${PREFIX#"~"} ;;
    *) prefix=$PWD/$PREFIX ;;
esac
root=${DESTDIR:-}$prefix
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
soname=libmillpond.so.${version%%.*}

install -D -m 755 "$built/millpond" "$root/bin/millpond"
install -D -m 755 "$built/libmillpond_c.so" "$root/lib/libmillpond.so.$version"
ln -sf "libmillpond.so.$version" "$root/lib/$soname"
ln -sf "$soname" "$root/lib/libmillpond.so"
install -D -m 755 -t "$root/lib" "$built/libmillpond_posix.so" "$built/libmillpond_rank.so"
# For another MPI than MPICC's, the command compiles this source when it is first needed.
rm -rf "$root/share/millpond/mpi" "$root/lib/millpond"
install -D -m 644 -t "$root/share/millpond/mpi" preload/mpi/*
if [ -n "${MPICC:-}" ]; then
    "$root/bin/millpond" build-layer "$MPICC" "$root/lib/millpond" ||
        echo "make install: warning: --log-messages will not work with $MPICC" >&2
fi
install -D -m 644 -t "$root/include" bindings/c/include/*.h
# As source, since a compiled Fortran module suits only the compiler that made it.
install -D -m 644 -t "$root/share/millpond/fortran" bindings/fortran/*.f90 bindings/fortran/*.inc

# The run path lets a program start on compute nodes without LD_LIBRARY_PATH.
install -D -m 644 /dev/null "$root/lib/pkgconfig/millpond.pc"
cat > "$root/lib/pkgconfig/millpond.pc" <<END
prefix=$(printf '%s' "$prefix" | sed 's/[ "#\\'\'']/\\&/g')
libdir=\${prefix}/lib
includedir=\${prefix}/include
fortrandir=\${prefix}/share/millpond/fortran

Name: millpond
Description: A transactional burst buffer that starts with the job
Version: $version
Cflags: -I\${includedir}
Libs: -L\${libdir} -Wl,-rpath,\${libdir} -lmillpond
END

echo "Installed Millpond $version under $root. Its pkg-config file is in $prefix/lib/pkgconfig."
