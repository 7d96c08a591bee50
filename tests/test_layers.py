"""Imports point down the layers."""

import ast
from pathlib import Path

import kernax

PACKAGE = Path(kernax.__file__).parent
LAYERS = [
    "_runtime",
    "kernels losses",
    "fused",
    "matrices",
    "linalg mercer model",
    "bases",
    "solvers",
    "training",
    "gradients",
    "fitting",
    "estimators",
    "tuning",
    "io plot",
    "cli",
    "__main__ __init__",
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *parts in (name.split(".") for name in imports_of(path)):
            assert package != "sklearn" or HEIGHTS[own] >= HEIGHTS["estimators"], path
            if package == "kernax" and parts and parts[0] not in (own, "__version__"):
                assert HEIGHTS[parts[0]] < HEIGHTS[own], (path, parts)
