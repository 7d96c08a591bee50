"""`kernax info`."""

import platform
from argparse import Namespace
from importlib.metadata import version
from typing import Any

import jax

import kernax
from kernax._runtime import store


def run(options: Namespace) -> None:
    for name, value in (_describe(options.model) if options.model else _surroundings()).items():
        if value is not None:
            print(f"{name}: {value}")


def _surroundings() -> dict[str, Any]:
    return {
        "kernax": kernax.__version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("jax", "jaxlib", "numpy", "scikit-learn")},
        "devices": ", ".join(
            f"{device.platform}:{device.id} ({device.device_kind})" for device in jax.devices()
        ),
        "compiled programs": store.folder() or "not kept",
    }


def _describe(path: str) -> dict[str, Any]:
    from kernax.cli.models import read_model

    model = read_model(path)
    return {
        "model": type(model).__name__,
        "kernel": model.kernel_,
        "loss": getattr(model, "loss_", None),
        "features": model.n_features_in_,
        "classes": model.classes_.tolist() if hasattr(model, "classes_") else None,
        "support vectors": len(model.support_) if hasattr(model, "support_") else None,
        "centres": None if hasattr(model, "support_") else len(model.dual_coef_),
        "probabilities": any(
            hasattr(model, name) for name in ("predict_proba", "noise_scale_", "density_marks_")
        ),
        "converged": getattr(model, "converged_", None),
        "method": model.plan_.title if hasattr(model, "plan_") else None,
        "fitted on": getattr(model, "device_", None),
    }
