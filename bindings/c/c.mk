# The C library, the Fortran module, the preload libraries and the command, through CMake.
# `make c` builds them, and `make install PREFIX=… [DESTDIR=…] [FC=…] [MPICC=…]` installs them.

CARGO ?= cargo
PREFIX ?= /usr/local

.PHONY: c install

# Paths reach the scripts as variables, so the shell never reads them as code.
c install: export CARGO := $(CARGO)
c install: export CMAKE_FOLDER = $(or $(CARGO_TARGET_DIR),target)/cmake-$(CARGO_PROFILE)
install: export PREFIX := $(PREFIX)
install: export DESTDIR := $(DESTDIR)

c:
	@sh packaging/build.sh

# Under sudo cargo is often not on PATH; what `make c` built is then installed as it is.
install: $(if $(shell command -v '$(subst ','\'',$(CARGO))'),c)
	@sh packaging/install.sh

include packaging/packaging.mk
