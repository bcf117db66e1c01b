"""The names that `import polarrig` exports."""

import ast
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import polarrig


def test_type_checkers_see_the_objects_that_are_exported_at_run_time():
    tree = ast.parse(Path(polarrig.__file__).read_text())
    declared = {
        alias.name: resolve_name(f"{node.module}:{alias.name}")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert declared == {name: getattr(polarrig, name) for name in polarrig.__all__}


def test_a_misspelled_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="anotate"):
        polarrig.anotate  # noqa: B018


def test_a_node_loads_neither_torch_nor_the_solver():
    program = "import sys; from polarrig import Node; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "zmq" in modules
    assert not {"torch", "numba", "scipy"} & set(modules)
