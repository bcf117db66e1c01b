"""Prevent a damaged recording from replacing an earlier export of the intact one."""

from annotate.export.take import ExportTake
from polarrig.errors import PolarrigError


def has_source_changed(take: ExportTake) -> bool:
    """Return whether the take's recorded files may differ from those that were last exported."""
    source = take.state.read_attribute("source")
    return source is None or source[0] != take.handle.content_digest


def require_no_lost_labels(take: ExportTake) -> None:
    """Check an exported take whose recorded files have changed.

    Raises:
        PolarrigError: The take is known to be damaged, or has fewer labels than were exported.
    """
    if take.handle.study.open_integrity(take.handle.info.name).has_accepted_losses:
        raise make_loss_error("part of its recording is lost")
    source = take.state.read_attribute("source")
    if source and take.labelled_count < source[1]:
        raise make_loss_error(f"it has {take.labelled_count} labelled frames, and had {source[1]}")


def make_loss_error(cause: str) -> PolarrigError:
    """Return the error for a take whose export would lose data. `cause` is a clause."""
    return PolarrigError(
        f"The take's input has changed since it was exported: {cause}. The exported files are "
        "kept. Restore the input and run `polarrig annotate`, or pass --allow-loss to replace them."
    )
