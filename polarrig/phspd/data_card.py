"""Render the data card: a Markdown summary of a dataset's contents and quality."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from polarrig.phspd.manifest import Manifest, TakeEntry
from polarrig.phspd.published import find_incompatibilities

DATA_CARD_FILE_NAME = "DATA_CARD.md"

_INTRODUCTION = """\
# Data card

Polarization images of people with 3D body labels, in the layout of the Polarization Human Shape
and Pose Dataset (Zou et al., ECCV 2020), written by polarrig. `polarrig verify` checks a copy, and
`polarrig.phspd.dataset.Dataset` reads it. `manifest.json` has everything here in full.

- The labels are model-labelled. They are in metres, in the polarization camera's frame (x right,
  y down, z ahead), at the time of its exposure.
- Colour and depth images are stored mirrored left to right. Calibrations and labels are not.
- No body model is included. The betas hold only for the model named below.
- The terms of use and the subjects' consent are for the publisher to state beside this file.
"""
_QUALITY_NOTE = """
Measurements are medians over the labelled frames. They tell how well the labels agree
with the recordings, and are not errors against an independent truth.
"""
_METRIC_TITLES = {
    "joint_miss_m": "Joint distance",
    "cloud_miss_m": "Cloud distance",
    "polar_miss_m": "Distance from the polarization view",
}
"""The column titles that differ from their metric's key."""
# An underscore between two alphanumeric characters has no meaning in Markdown.
_MARKUP_PATTERN = re.compile(r"^[=+@]|[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")
"""Line breaks, terminal escapes and overrides of the text direction."""


def render_data_card(manifest: Manifest) -> str:
    """Return the data card's Markdown, which depends only on `manifest`."""
    takes = manifest.takes.values()
    blocks = [_INTRODUCTION]
    blocks += ["## Subjects\n", "No subject is in two splits.\n", _render_subject_table(manifest)]
    blocks += [f"The {split} split has no labelled frames.\n" for split in manifest.empty_splits]

    blocks += ["## Quality\n", _render_quality_table(manifest)]
    if manifest.spot_check:
        blocks.append(f"{_escape_markup(manifest.spot_check)}\n")

    if reason_counts := Counter(reason for take in takes for reason in take.discarded.values()):
        blocks.append("## Discarded frames\n")
        blocks.append(_render_table(["Reason", "Frames"], reason_counts.most_common()))

    blurred_count = sum(take.faces_blurred for take in takes)
    blocks += ["## Faces\n", f"Faces are blurred in {blurred_count} of the {len(takes)} takes.\n"]
    if blurred_count:
        blocks.append(
            "Their depth images have no readings on heads, where the normal labels are the body "
            "model's own. A frame with no label is blurred whole.\n"
        )

    blocks.append("## The PHSPD authors' readers\n")
    if incompatibilities := find_incompatibilities(manifest):
        blocks.append("Go by the manifest, because these of their conditions do not hold:\n")
        blocks.append("".join(f"- {_escape_markup(text)}\n" for text in incompatibilities))
    else:
        blocks.append("All their conditions hold.\n")
    return "\n".join(blocks)


def _render_subject_table(manifest: Manifest) -> str:
    header = ["Subject", "Gender", "Split", "Takes", "Labelled frames", "Body model"]
    rows = []
    for name, subject in manifest.subjects.items():
        takes = [take for take in manifest.takes.values() if take.subject == name]
        labelled_count = _format_labelled_count(takes)
        model = f"{subject.body_model} ({subject.body_model_digest})"
        rows.append([name, subject.gender, subject.split, len(takes), labelled_count, model])
    return _render_table(header, rows)


def _render_quality_table(manifest: Manifest) -> str:
    metrics = list(dict.fromkeys(name for take in manifest.takes.values() for name in take.quality))
    titles = map(_format_metric_title, metrics)
    rows = []
    for name, take in manifest.takes.items():
        blank_count = sum(map(len, take.missing.values()))
        values = (
            _format_metric(metric, take.quality[metric]) if metric in take.quality else ""
            for metric in metrics
        )
        rows.append([name, _format_labelled_count([take]), blank_count, *values])
    table = _render_table(["Take", "Labelled frames", "Blank images", *titles], rows)
    return table + _QUALITY_NOTE if metrics else table


def _format_metric_title(name: str) -> str:
    return _METRIC_TITLES.get(name, name.rpartition("_")[0].replace("_", " ").capitalize())


def _format_metric(name: str, value: float) -> str:
    """Format `value` according to the unit suffix of `name`."""
    by_suffix = {"m": f"{value * 1000:.1f} mm", "px": f"{value:.1f} px", "share": f"{value:.1%}"}
    return by_suffix.get(name.rpartition("_")[2], f"{value:.3g}")


def _format_labelled_count(takes: Sequence[TakeEntry]) -> str:
    frame_count = sum(take.frames for take in takes)
    discarded_count = sum(len(take.discarded) for take in takes)
    return f"{frame_count - discarded_count:,} of {frame_count:,}"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(_escape_markup, line))} |\n" for line in lines)


def _escape_markup(value: object) -> str:
    """Return `value` as one line, with its Markdown and HTML syntax escaped."""
    return _MARKUP_PATTERN.sub(r"\\\g<0>", _CONTROL_CHARACTERS.sub(" ", str(value)))
