"""Kernel machines in JAX.

Names are imported on first use, so that the functional core never loads scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernax import kernels, losses
    from kernax.estimators.classifier import KernelClassifier
    from kernax.estimators.kernel_ridge import KernelRidge
    from kernax.estimators.regressor import KernelRegressor
    from kernax.estimators.svc import SVC, NuSVC
    from kernax.estimators.svr import SVR, NuSVR, OneClassSVM
    from kernax.fitting import fit
    from kernax.matrices.products import gram, matvec
    from kernax.mercer import check_mercer
    from kernax.model import Model

__version__ = "0.1.0"

_HOMES = {
    "KernelClassifier": "estimators.classifier",
    "KernelRegressor": "estimators.regressor",
    "KernelRidge": "estimators.kernel_ridge",
    "Model": "model",
    "NuSVC": "estimators.svc",
    "NuSVR": "estimators.svr",
    "OneClassSVM": "estimators.svr",
    "SVC": "estimators.svc",
    "SVR": "estimators.svr",
    "check_mercer": "mercer",
    "fit": "fitting",
    "gram": "matrices.products",
    "matvec": "matrices.products",
}
__all__ = [
    "SVC",
    "SVR",
    "KernelClassifier",
    "KernelRegressor",
    "KernelRidge",
    "Model",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "check_mercer",
    "fit",
    "gram",
    "kernels",
    "losses",
    "matvec",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kernax' has no attribute {name!r}")
    module = importlib.import_module(f"kernax.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
