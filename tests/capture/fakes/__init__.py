"""Strict fakes of the vendors' libraries. They also run in a node process on Python 3.12."""

from pathlib import Path

VENDOR_MODULE_DIRECTORY = Path(__file__).parent / "vendor_modules"
"""On a process's import path, this directory provides fakes that stream in real time."""
