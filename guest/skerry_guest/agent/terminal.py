"""A pseudo-terminal for one command."""

import fcntl
import os
import struct
import termios

_IUTF8 = 0o40000


class Terminal:
    """The agent keeps the inner end open too, so a program may close it and open /dev/tty later."""

    def __init__(self, columns: int, rows: int) -> None:
        self.outer, self.inner = os.openpty()
        self._is_open = True
        modes = termios.tcgetattr(self.inner)
        # Or a backspace would erase one byte of a character.
        modes[0] |= _IUTF8
        termios.tcsetattr(self.inner, termios.TCSANOW, modes)
        os.set_blocking(self.outer, False)
        self.resize(columns, rows)

    def resize(self, columns: int, rows: int) -> None:
        self.size = columns, rows
        if self._is_open:
            fcntl.ioctl(self.outer, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def close(self) -> None:
        self._is_open = False
        os.close(self.inner)
        os.close(self.outer)


def take_control() -> None:
    """In the child, between its new session and exec. Ctrl-C and job control depend on this."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
