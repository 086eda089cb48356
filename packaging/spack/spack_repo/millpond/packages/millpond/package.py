# ruff: noqa: F403, F405, I001

import os

from spack_repo.builtin.build_systems.cmake import CMakePackage
from spack_repo.builtin.build_systems.python import PythonPipBuilder

from spack.package import *


class Millpond(CMakePackage):
    """A transactional burst buffer that starts with the job."""

    # Millpond has no public address. `make dist` writes this archive, and its checksum beside it.
    url = f"file://{os.getcwd()}/millpond-0.1.0.tar.gz"
    manual_download = True

    license("Apache-2.0")

    version("0.1.0")

    variant("fortran", default=True, description="Compile the Fortran module")
    variant("mpi", default=True, description="Compile the layer for --log-messages")
    variant("python", default=False, description="Install the Python package")
    variant("libfabric", default=False, description="Provide libfabric, which is loaded at run time")

    depends_on("c", type="build")
    depends_on("fortran", type="build", when="+fortran")
    depends_on("cmake@3.20:", type="build")
    depends_on("rust@1.92:", type="build")
    depends_on("mpi", type=("build", "link", "run"), when="+mpi")
    depends_on("libfabric@1.17:", type="run", when="+libfabric")

    with when("+python"):
        extends("python")
        depends_on("python@3.10:", type=("build", "run"))
        depends_on("py-numpy@1.23:", type=("build", "run"))
        depends_on("py-maturin@1.9.4:1", type="build")
        depends_on("py-pip", type="build")

    requires("platform=linux", msg="Millpond runs only on Linux")

    def setup_build_environment(self, env):
        # CMake's build and pip's then share what they compile.
        env.set("CARGO_TARGET_DIR", join_path(self.stage.path, "target"))

    def setup_run_environment(self, env):
        if self.spec.satisfies("+libfabric"):
            env.prepend_path("LD_LIBRARY_PATH", self.spec["libfabric"].libs.directories[0])

    def cmake_args(self):
        mpicc = self.spec["mpi"].mpicc if self.spec.satisfies("+mpi") else False
        return [self.define_from_variant("MILLPOND_FORTRAN", "fortran"), self.define("MILLPOND_MPICC", mpicc)]

    # Before, so that CMake's `millpond` command, which needs no Python, replaces the package's.
    @run_before("install", when="+python")
    def install_python_package(self):
        arguments = [*PythonPipBuilder.std_args(self), f"--prefix={self.prefix}", "."]
        with working_dir(self.stage.source_path):
            self.spec["python"].command("-m", "pip", *arguments)

    def test_command(self):
        """Run a program under `millpond run`."""
        millpond = Executable(self.prefix.bin.millpond)
        millpond("run", "out", "--memory", "64M", "--", "true")
