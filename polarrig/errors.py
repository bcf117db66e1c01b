"""Exceptions for problems that the user can fix."""


class PolarrigError(Exception):
    """Invalid input or a missing resource. The message states the cause and the remedy.

    The command line prints it without a traceback. Any other exception indicates a bug.
    """


class AmbiguousTimeOffset(PolarrigError):
    """Cameras are not synchronized, and the motion fits several offsets equally well."""


class UnreadableImage(PolarrigError):
    """One stored image is missing or corrupt. Other images of the stream may be intact."""


class InputUnavailable(PolarrigError):
    """A take's file cannot be read at present, or changed while it was read.

    Unlike `UnreadableImage`, it says nothing about the file's contents. It fails the take, and no
    result may be stored.
    """


class DamagedRecording(PolarrigError):
    """A recorded file is missing, truncated, or differs from its checksum."""


def make_unavailable_input_error(path: object, error: OSError) -> InputUnavailable:
    """Return the error for an I/O failure while reading a take's file at `path`."""
    return InputUnavailable(
        f"Cannot read {path}: {error.strerror}. Check its disk, network share and permissions, "
        "then run the command again."
    )


def format_os_error(error: OSError) -> str:
    """Return the message of `error` with a generic remedy, for when no specific one is known."""
    return f"{error}. Check the path, its permissions and the free space."


def make_missing_footage_error(path: object) -> InputUnavailable:
    """Return the error for imported footage that no longer exists at `path`."""
    return InputUnavailable(
        f"{path} no longer exists. Move it back, or repeat its import from its current path with "
        "the same --take, which keeps the take's labels and review."
    )
