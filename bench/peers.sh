#!/bin/sh
# Makes sure that the prefix $1 holds ADIOS2's C library, HDF5 and Open MPI, from conda-forge if it has none.
set -eu

[ -e "$1/lib/libadios2_c_mpi.so" ] && [ -e "$1/lib/libhdf5.so" ] && exit 0
if [ -e "$1" ]; then
    echo "make bench: $1 lacks libadios2_c_mpi.so or libhdf5.so; remove it, or give another PEERS=" >&2
    exit 1
fi
for installer in micromamba mamba conda; do
    command -v $installer > /dev/null || continue
    echo "Installing ADIOS2 and HDF5 from conda-forge into $1"
    $installer create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
        'libadios2=2.12*=mpi_openmpi*' 'hdf5=*=mpi_openmpi*' > /dev/null && exit 0
done
cat >&2 <<END
make bench: cannot install ADIOS2 and HDF5 from conda-forge. Either
  - put micromamba, mamba or conda on PATH, or
  - give PEERS=<a prefix that holds both, and the Open MPI that they were built with>, or
  - leave them out: give ONLY= without the node suite's peers and the staging suite's follow
END
exit 1
