"""Initialization of a study for recording."""

from pathlib import Path

import tomlkit

from capture.named_rigs import NAMED_RIGS
from capture.network.keys import generate_keys
from polarrig.errors import PolarrigError
from polarrig.settings.capture import CaptureSettings
from polarrig.study import Study

EXAMPLE_SUBJECT = "subject01"

_EXAMPLE_SUBJECT_TOML = f"""\
[subjects.{EXAMPLE_SUBJECT}] # One table for each person, in the order of recording.
gender = "neutral" # Or "female" or "male".
"""
_TEMPLATE_FIELDS = {"port", "fps", "nodes", "plan"}
"""The `[capture]` settings that are written out with their defaults, for the user to edit."""


def init_study(root: Path | str, master: str | None = None, rig: str | None = None) -> Study:
    """Write a rig, the default plan and an example subject to `study.toml`, and generate the keys.

    Existing settings and keys are kept, so calling this again is safe.

    Args:
        root: The study's directory. It is created if it does not exist.
        master: The host name or IPv4 address at which the nodes reach this PC. By default, each
            existing key file keeps its address, and a new one gets this PC's host name.
        rig: A key of `NAMED_RIGS`, for a study that has no rig yet. The default is "phspd".

    Returns:
        The opened study.

    Raises:
        PolarrigError: If `master` is not a host name or an IPv4 address, or if `rig` is unknown or
            differs from the study's rig.
    """
    if rig is not None and rig not in NAMED_RIGS:
        raise PolarrigError(f"Unknown rig {rig!r}; expected one of {', '.join(NAMED_RIGS)}.")
    study, nodes = Study.open_or_create(root), dict(NAMED_RIGS[rig or "phspd"])
    with study.editing() as settings:
        if "capture" not in settings:
            if "subjects" not in settings:
                settings["subjects"] = tomlkit.parse(_EXAMPLE_SUBJECT_TOML)["subjects"]
            defaults = CaptureSettings(nodes=nodes).model_dump(
                include=_TEMPLATE_FIELDS, exclude_none=True, mode="json"
            )
            for name, node in defaults["nodes"].items():
                defaults["nodes"][name] = {"sensor": node["sensor"]} | node  # List it first.
            settings["capture"] = tomlkit.item(defaults)
        elif rig and study.settings.capture.nodes != nodes:
            raise PolarrigError(
                f"{study.settings_path} already has a rig other than {rig!r}. Edit its "
                "[capture.nodes] tables, and run `polarrig init` without --rig."
            )
    generate_keys(study.root, study.settings.capture.nodes, study.settings.capture.port, master)
    return study
