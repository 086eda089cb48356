# The C library, the preload libraries and the command: `make c` builds them, `make install PREFIX=… [DESTDIR=…]` installs them.

CARGO ?= cargo
PREFIX ?= /usr/local
MPICC ?= $(shell command -v mpicc)

.PHONY: c install

c:
	$(CARGO) build --profile $(CARGO_PROFILE) --locked -p millpond-c -p millpond-cli -p millpond-posix -p millpond-rank

# Paths reach the script as variables, so the shell never reads them as code.
install: export PREFIX := $(PREFIX)
install: export DESTDIR := $(DESTDIR)
install: export MPICC := $(MPICC)
# Under sudo cargo is often not on PATH; what `make c` built is then installed as it is.
install: $(if $(shell command -v $(CARGO)),c)
	@sh bindings/c/install.sh
