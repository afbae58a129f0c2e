"""Imports point one way, type-only ones included, and each class has a name of its own."""

import ast
import inspect
from collections import Counter
from graphlib import TopologicalSorter
from importlib import import_module

import pytest
from programs import ROOT

LAYERS = [
    {"errors", "fbs"},
    {"common"},
    {"wire"},
    {"quorum"},
    {"core"},
    {"waits", "drivers"},
    {"registry"},
    {"__init__"},
    {"cluster", "jobs"},
    {"testing", "prometheus", "otel"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "taskreg").rglob("*.py")
}


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                yield inner if (inner := f"{node.module}.{alias.name}") in TREES else node.module


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


def test_a_layer_imports_only_those_below_it():
    pairs = [(module, other) for module in TREES for other in imports(module) if other in TREES]
    crossing = [pair for pair in pairs if layer_of(pair[0]) != layer_of(pair[1])]
    assert crossing and [(a, b) for a, b in crossing if HEIGHT[layer_of(b)] >= HEIGHT[layer_of(a)]] == []


def test_no_modules_import_one_another_in_a_cycle():
    graph = {module: set(imports(module)) & set(TREES) for module in TREES}
    assert set(TopologicalSorter(graph).static_order()) == set(TREES)


@pytest.mark.parametrize("layer", ["common", "wire", "quorum", "core", "waits"])
def test_the_core_has_no_io_or_threads_and_one_module_knows_asyncio(layer):
    outside = {"asyncio", "threading", "socket", "select", "os", "logging"}
    found = {(module, name) for module in TREES if layer_of(module) == layer for name in imports(module)}
    assert found and {pair for pair in found if pair[1].split(".")[0] in outside} <= {
        ("taskreg.core.coroutines", "asyncio")
    }


def test_no_two_classes_share_a_name():
    trees = [tree for module, tree in TREES.items() if module != "taskreg.fbs"]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert not " ".join(name for name, count in names.items() if count > 1)


@pytest.mark.parametrize("package", ["taskreg", "taskreg.wire", "taskreg.cluster", "taskreg.jobs", "taskreg.testing"])
def test_public_names_have_help_in_either_build(package):
    module = import_module(package)
    public = {name: getattr(module, name) for name in module.__all__ if callable(getattr(module, name))}
    for name, kind in list(public.items()):
        for member, value in inspect.getmembers(kind, inspect.isroutine) if inspect.isclass(kind) else []:
            home = next((base for base in kind.__mro__ if member in vars(base)), object)
            if not member.startswith("_") and home.__module__.startswith("taskreg"):
                public[f"{name}.{member}"] = value
    undocumented = " ".join(name for name, value in public.items() if not inspect.getdoc(value))
    assert public and not undocumented, undocumented
