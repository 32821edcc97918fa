"""Imports run down the layers of docs/internals.md."""

import ast
import re
from pathlib import Path

import pytest

import lutjax

ROOT = Path(lutjax.__file__).parents[1]  # site-packages, if a wheel is being tested
LAYERS = ["api", "storage", "methods", "planning", "core", "graph", "ops", "codegen", "sharding"]


def get_imported_modules(path):
    """Yields the dotted name of all that a file imports from lutjax, split into its parts."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1:] for name in names if name.startswith("lutjax."))


def test_every_module_is_in_a_documented_layer():
    names = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("lutjax/**/*.py")}
    assert names == {*LAYERS, "__init__.py", "_version.py"}
    manual = (Path(__file__).parents[1] / "docs/internals.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| `(\w+)/` \|", manual) == LAYERS


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_lower_layers(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "_version"}
    for path in ROOT.glob(f"lutjax/{layer}/**/*.py"):
        assert {parts[0] for parts in get_imported_modules(path)} <= allowed, path


@pytest.mark.parametrize("layer", ["methods", "ops"])
def test_sibling_packages_do_not_import_each_other(layer):
    for path in ROOT.glob(f"lutjax/{layer}/*/**/*.py"):
        package = path.relative_to(ROOT).parts[2]
        siblings = {parts[1] for parts in get_imported_modules(path) if parts[0] == layer}
        # Zero skipping extends the convolutions.
        base = {"methods": "strides", "ops": "conv"}[layer] if package == "zeros" else package
        assert siblings <= {package, base, "common"}, path
