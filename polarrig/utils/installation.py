"""The distinction between a full installation and a capture node's light installation."""

import sys

from polarrig.errors import PolarrigError

FULL_PYTHON_VERSION = (3, 14)


def require_full_python(feature: str) -> None:
    """Raise `PolarrigError` if this Python is one on which only a capture node runs."""
    if sys.version_info < FULL_PYTHON_VERSION:
        required, actual = ("{}.{}".format(*v) for v in (FULL_PYTHON_VERSION, sys.version_info))
        raise PolarrigError(
            f"{feature} needs the full install on Python {required}; this is Python {actual}, "
            "which runs only `polarrig node` and `polarrig doctor --capture-pc`. Run "
            "`make install` in the source directory, and use .venv/bin/polarrig."
        )
