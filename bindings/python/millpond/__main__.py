"""The `millpond` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Undo what Python did to signals, for the command's sake and for the programs that it starts.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # -P keeps a millpond.py in the working directory from standing in for this package.
    safe_path = ["-P"] if sys.version_info >= (3, 11) else []
    return _native.main(["millpond", *sys.argv[1:]], [sys.executable, *safe_path, "-m", "millpond"])


if __name__ == "__main__":
    sys.exit(main())
