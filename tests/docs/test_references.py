"""The manual says only what the product does: its commands, settings, names, links and examples."""

import ast
import re
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import click
import numpy as np
import pytest

from polarrig.settings import StudySettings
from polarrig.utils.strict_model import find_nested_models
from polarrig_cli.main import COMMANDS, main
from sfp_models.recipes import Recipe
from simulation.truth import load_truth
from tests.docs.pages import (
    DOCS,
    PAGES,
    ROOT,
    ROOT_PAGES,
    find_code_blocks,
    find_code_spans,
    find_command_lines,
    read_prose,
    run_python_blocks,
)
from tools.manual_references import SETTINGS_BY_TITLE

PACKAGES = "|".join(path.parent.name for path in ROOT.glob("*/py.typed"))

parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_commands(group=main, prefix=""):
    """Yield the full name and the object of each command."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from list_commands(command, f"{name} ")
        else:
            yield prefix + name, command


@pytest.fixture
def parse_command_line(monkeypatch, tmp_path):
    """Return a function that parses a command line without running it."""
    monkeypatch.setattr(click.Command, "invoke", lambda self, context: None)
    monkeypatch.chdir(tmp_path)
    Path("rgbd1.json").touch()  # `node` requires its key file to exist.

    def parse_command_line(line):
        arguments = shlex.split(re.sub(r"\[|\](\.\.\.)?", "", line), comments=True)
        # An upper-case word is a placeholder, and every parameter but a choice accepts 1.
        main(["1" if re.fullmatch("[A-Z]+", w) else w for w in arguments], standalone_mode=False)

    return parse_command_line


def test_a_wrong_command_line_is_detected(parse_command_line):
    for line in ("anotate study", "sfp trian set", "export a b --format smlp", "status a --jsno"):
        with pytest.raises(click.UsageError):
            parse_command_line(line)


@parametrize_pages
def test_command_lines_parse(page, parse_command_line):
    for line in find_command_lines(page):
        parse_command_line(line)
    for span in find_code_spans(page):
        if mention := re.fullmatch(rf"(?:polarrig )?((?:{'|'.join(COMMANDS)}) [^=]+)", span):
            # Prose may name a command without its required arguments.
            with suppress(click.MissingParameter, click.exceptions.NoArgsIsHelpError):
                parse_command_line(mention[1])


@parametrize_pages
def test_options_exist(page):
    parameters = [parameter for _, command in list_commands() for parameter in command.params]
    options = {option for p in parameters for option in (*p.opts, *p.secondary_opts)}
    named = {span.split()[0] for span in find_code_spans(page) if span.startswith("--")}
    assert named <= options | {"--help", "--version"}


@parametrize_pages
def test_settings_are_valid(page):
    for block in find_code_blocks(page, "toml"):
        StudySettings.from_dict(tomllib.loads(block), page)


def test_every_table_of_settings_is_in_the_reference():
    tables = {StudySettings, Recipe}
    fields = (
        field for table in SETTINGS_BY_TITLE.values() for field in table.model_fields.values()
    )
    tables |= {table for field in fields for table in find_nested_models(field.annotation)}
    assert tables == set(SETTINGS_BY_TITLE.values())


def test_every_option_has_a_help_text():
    for name, command in list_commands():
        for option in command.params:
            assert isinstance(option, click.Argument) or option.help, f"{name} {option.opts}"


@pytest.mark.parametrize("page", ROOT_PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    """The strict MkDocs build checks the links of the other pages."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


@parametrize_pages
def test_python_names_and_source_files_exist(page):
    for span in find_code_spans(page):
        if re.fullmatch(rf"({PACKAGES})(\.\w+)+", span):
            resolve_name(span)
        elif re.fullmatch(r"\w+/[\w/]+\.py", span):
            assert (ROOT / span).exists()
    for node in (n for block in find_code_blocks(page, "python") for n in ast.parse(block).body):
        if isinstance(node, ast.ImportFrom) and re.match(rf"({PACKAGES})\b", node.module):
            for alias in node.names:
                resolve_name(f"{node.module}.{alias.name}")


def test_every_command_has_its_function():
    rows = re.findall(r"^\| `([^`]+)` \| `\w+\.", read_prose(DOCS / "python.md"), re.MULTILINE)
    assert set(dict(list_commands())) <= set(rows)


def test_examples_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    variables = run_python_blocks(DOCS / "python.md")
    truth = load_truth(variables["study"], variables["name"]).body().joints
    assert np.linalg.norm(variables["joints"] - truth, axis=-1).mean() < 0.06
    assert variables["prediction"].picture.exists()
    assert variables["polar_image"].shape == variables["channels"].shape
    assert variables["review"].take.decisions.effect_digest
    assert variables["posed"].joints.shape == (24, 3)
