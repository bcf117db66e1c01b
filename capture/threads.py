"""Background threads whose lifetime is a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_in_background(target: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `target(stop_event)` in a thread. On exit, set `stop_event` and join the thread."""
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
