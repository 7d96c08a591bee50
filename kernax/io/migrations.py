"""Bringing the header of an older model file up to the present format."""

from typing import Any

VERSION = 2


def migrate(model: Any, version: int) -> Any:
    return _from_version_1(model) if version < 2 else model


def _from_version_1(node: Any) -> Any:
    """A search holds estimators of its own, so every level of the header is visited."""
    if isinstance(node, list):
        return list(map(_from_version_1, node))
    if not isinstance(node, dict):
        return node
    node = {key: _from_version_1(value) for key, value in node.items()}
    if "parameters" not in node or "state" not in node:
        return node
    parameters, state = node["parameters"], node["state"]
    # "sgd" left the choice to kernax, unless a max_iter ruled the exact solver out.
    is_constrained = parameters.get("C") == {"float": "inf"}
    if parameters.get("solver") == "sgd" and (parameters["max_iter"] is None or is_constrained):
        parameters["solver"] = "auto"
    if "label_order" in state:
        node["attributes"]["label_order_"] = state.pop("label_order")
    # A precomputed kernel's centres are now the positions of its columns.
    if parameters.get("kernel") == "precomputed" and "expansion" in node:
        node["expansion"]["centers"] = state["center_index"]
    return node
