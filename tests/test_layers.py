"""Imports point one way."""

import ast

import pytest
from programs import ROOT

LAYERS = [
    {"errors", "fbs"},
    {"common"},
    {"wire"},
    {"quorum"},
    {"core"},
    {"drivers"},
    {"registry"},
    {"__init__"},
    {"cluster", "jobs"},
    {"testing", "prometheus"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "taskreg"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_layer_imports_only_those_below_it():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            root, part, *_ = f"{name}.".split(".")
            other = part if part in HEIGHT else "__init__"
            if root == "taskreg" and other != layer and HEIGHT[other] >= HEIGHT[layer]:
                upward.append((path.name, name))
    # The one exception is for an annotation, and is never run.
    assert upward == [("errors.py", "taskreg.core.task.Task")]


@pytest.mark.parametrize("layer", ["wire", "core"])
def test_the_core_has_no_io_threads_or_asyncio(layer):
    roots = {name.split(".")[0] for path in (PACKAGE / layer).glob("*.py") for name in imports(path)}
    assert roots and not roots & {"asyncio", "threading", "socket", "select", "os", "time", "logging"}
