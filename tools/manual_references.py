"""An MkDocs hook that fills the manual's reference pages from the code.

A page requests a reference with a line such as `<!-- reference: commands -->`.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Literal, get_args, get_origin

import griffe
from pydantic.fields import FieldInfo

import polarrig
from polarrig.settings import StudySettings, SubjectSettings, TakeSettings
from polarrig.settings.annotate import AnnotateSettings
from polarrig.settings.capture import ActionGroup, CaptureSettings, NodeSettings
from polarrig.utils.strict_model import StrictModel
from polarrig_cli.main import COMMANDS
from sfp_models.recipes import BodyStage, NormalStage, Recipe

SETTINGS_BY_TITLE: dict[str, type[StrictModel]] = {
    "Top level": StudySettings,
    "`[subjects.NAME]`": SubjectSettings,
    "`[takes.NAME]`": TakeSettings,
    "`[annotate]`": AnnotateSettings,
    "`[capture]`": CaptureSettings,
    "`[capture.plan.NAME]`": ActionGroup,
    **{
        f'Nodes with `sensor = "{model.model_fields["sensor"].default}"`': model
        for model in get_args(get_args(NodeSettings)[0])
    },
    "Training recipe": Recipe,
    "Training recipe: `normals`": NormalStage,
    "Training recipe: `body`": BodyStage,
}

_BOUND_PHRASES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_RESULT_CLASSES = (
    "annotate.pipeline.result.AnnotationResult",
    "polarrig.phspd.dataset.DatasetTake",
    "annotate.export.exporter.ExportResult",
    "annotate.labels.Labels",
    "sfp_models.prediction.Prediction",
    "polarrig.take.Take",
    "polarrig_cli.status.TakeStatus",
    "annotate.verify.run.VerificationResult",
)
"""The classes that the public functions return, and that users read but do not create."""
_PUBLIC_MEMBERS_BY_CLASS = {
    "Node": ["run"],
    "Study": ["open", "open_or_create", "settings", "editing", "take_names", "take", "rig"],
    "Take": ["times_ns", "fps", "image"],
}
"""The other members of these classes are for polarrig's own packages."""
_COMMAND_DIRECTIVE = """\
::: mkdocs-click
    :module: polarrig_cli.commands.{module}
    :command: {attribute}
    :prog_name: polarrig {name}
    :depth: {depth}
"""


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each reference marker in a page with the generated Markdown."""
    generators = {"commands": _format_commands, "settings": _format_settings, "api": _format_api}
    return re.sub(
        r"<!-- reference: (\w+) -->", lambda match: "\n".join(generators[match[1]]()), markdown
    )


def _format_commands() -> Iterator[str]:
    for name in COMMANDS:
        yield _COMMAND_DIRECTIVE.format(module=name, attribute="command", name=name, depth=1)
        if name == "calibrate":  # Its default command is not among the group's subcommands.
            yield _COMMAND_DIRECTIVE.format(
                module=name, attribute="calibrate_study_command", name=name, depth=2
            )


def _format_api() -> Iterator[str]:
    module_by_name = polarrig.MODULE_BY_NAME | {"PolarrigError": "polarrig.errors"}
    for name in sorted(module_by_name, key=str.lower):
        yield _format_api_directive(f"{module_by_name[name]}.{name}", f"polarrig.{name}")
    for path in _RESULT_CLASSES:
        yield _format_api_directive(path, path)


def _format_api_directive(path: str, title: str) -> str:
    name = title.rpartition(".")[2]
    options = {"heading": title, "toc_label": name, "members": _PUBLIC_MEMBERS_BY_CLASS.get(name)}
    return f"::: {path}\n    options: {json.dumps(options)}\n"


def _format_settings() -> Iterator[str]:
    for title, model in SETTINGS_BY_TITLE.items():
        fields = {name: field for name, field in model.model_fields.items() if name != "sensor"}
        yield f"\n## {title}\n"
        yield (
            "| Setting | Default | Meaning |\n|---|---|---|" if fields else "There are no settings."
        )
        for name, field in fields.items():
            meaning = " ".join([_read_description(model, name), *_format_values(field)])
            yield f"| `{name}` | {_format_default(field)} | {meaning} |"


def _read_description(model: type[StrictModel], name: str) -> str:
    """Return the attribute docstring of the field `name`, which a base class may declare.

    Raises:
        ValueError: The field has none.
    """
    for base in model.__mro__[: model.__mro__.index(StrictModel)]:
        member = _load_module(base.__module__)[base.__name__].members.get(name)
        if member and member.docstring:
            return " ".join(member.docstring.value.split())
    raise ValueError(f"The setting {model.__name__}.{name} has no docstring. Add one below it.")


_load_module = cache(griffe.load)


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_scalar = isinstance(field.default, str | int | float | tuple)
    return f"`{json.dumps(field.default)}`" if is_scalar else ""


def _format_values(field: FieldInfo) -> Iterator[str]:
    """Yield sentences that state the field's choices and bounds."""
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal and len(choices := get_args(annotation)) > 1:
            yield f"Values: {', '.join(f'`{json.dumps(choice)}`' for choice in choices)}."
    bounds = [
        f"{phrase} {getattr(constraint, key):g}"
        for key, phrase in _BOUND_PHRASES.items()
        for constraint in field.metadata
        if hasattr(constraint, key)
    ]
    if bounds:
        yield f"It must be {' and '.join(bounds)}."
