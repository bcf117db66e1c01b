"""Unbuffered keyboard input with a timeout, on Windows and POSIX terminals."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

type KeyReader = Callable[[float], str]
"""Takes a timeout in seconds, and returns the key that was pressed, or "" on a timeout."""

if sys.platform == "win32":
    import msvcrt

    _POLL_INTERVAL_S = 0.01

    @contextmanager
    def open_keyboard() -> Iterator[KeyReader]:
        """Yield a function that reads one key press."""

        def read_key(timeout_s: float) -> str:
            deadline_s = time.monotonic() + timeout_s
            while not msvcrt.kbhit():
                if time.monotonic() > deadline_s:
                    return ""
                time.sleep(_POLL_INTERVAL_S)
            # An arrow key sends two codes, and the second is a letter. `kbhit` reports the second
            # code only after `getch`, not after `getwch`.
            codes = b""
            while msvcrt.kbhit():
                codes += msvcrt.getch()
            return codes.decode("latin-1")

        yield read_key

else:
    import select
    import termios
    import tty

    _MAX_SEQUENCE_BYTES = 32

    @contextmanager
    def open_keyboard() -> Iterator[KeyReader]:
        """Put the terminal into cbreak mode, and yield a function that reads one key press."""
        descriptor = sys.stdin.fileno()

        def read_key(timeout_s: float) -> str:
            readable, _, _ = select.select([descriptor], [], [], timeout_s)
            if not readable:
                return ""
            # Read an arrow key's whole escape sequence, so that its last letter is not a command.
            return os.read(descriptor, _MAX_SEQUENCE_BYTES).decode(errors="ignore")

        original_attributes = termios.tcgetattr(descriptor)
        tty.setcbreak(descriptor)
        try:
            yield read_key
        finally:
            termios.tcsetattr(descriptor, termios.TCSADRAIN, original_attributes)
