"""The warnings that `annotate` printed for a take, recovered from its stored results."""

from annotate.pipeline.result import LabelCounts
from annotate.pipeline.stages.camera_check import load_camera_warnings
from annotate.pipeline.stages.subject_detection import list_people, list_people_warnings
from annotate.storage.takes import TakeHandle


def load_take_warnings(handle: TakeHandle, counts: LabelCounts) -> list[str]:
    """Return the warnings about a labelled take or person, without the take's name."""
    prefix, take = f"{handle.info.name}: ", handle.whole_take
    warnings = [text.removeprefix(prefix) for text in load_camera_warnings(handle)]
    warnings += list_people_warnings(take, len(list_people(take)))
    warnings += [f"{count} discarded: {reason}" for reason, count in counts.discard_counts.items()]
    if counts.missing_image_count:
        warnings.append(f"{counts.missing_image_count} images were missing or corrupt")
    return warnings
