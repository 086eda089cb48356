"""The `terminal` fixture: a command on a pseudo-terminal, and the screen that its output makes."""

import fcntl
import os
import select
import struct
import termios

import pyte
import pytest

from support import wait_for

# As pyte records this private mode.
ALTERNATE_SCREEN = 1049 << 5


class Terminal:
    def __init__(self, spawn, argv, size):
        self._master, self._slave = os.openpty()
        self.screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self.screen)
        self.resize(*size)
        self._modes = termios.tcgetattr(self._slave)
        # The shell leads a session, so the terminal that it opens becomes the controlling one.
        shell = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._slave)]
        self.process = spawn([*shell, *argv], env={"TERM": "xterm"})

    def text(self):
        while select.select([self._master], [], [], 0)[0]:
            self._stream.feed(os.read(self._master, 1 << 16))
        return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, *texts):
        """Wait until all are on the screen at once."""

        def has_all():
            running, screen = self.process.running(), self.text()
            found = all(text in screen for text in texts)
            assert found or running, f"it ended before it showed {texts}:\n{screen}"
            return found

        wait_for(has_all, f"the screen to show {texts}")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def finish(self, status=0):
        wait_for(lambda: (self.text(), not self.process.running())[1], "it to end")
        assert self.process.wait() == status, self.text()

    def is_as_found(self):
        self.text()
        is_plain = ALTERNATE_SCREEN not in self.screen.mode and not self.screen.cursor.hidden
        return is_plain and termios.tcgetattr(self._slave) == self._modes

    def hang_up(self):
        if self._master is not None:
            os.close(self._slave)
            os.close(self._master)
            self._master = None


@pytest.fixture
def terminal(spawn):
    """terminal(*argv, size=(columns, rows)) starts a command on a Terminal."""
    started = []

    def terminal(*argv, size=(110, 30)):
        started.append(Terminal(spawn, argv, size))
        return started[-1]

    yield terminal
    for own in started:
        if own._master is not None:
            print(own.text())
        own.hang_up()
