"""Kernel machines in JAX."""

# Each name is imported on first use, so that the functional core never loads scikit-learn.
__lazy_modules__ = [
    "kernax",
    "kernax.estimators.classifier",
    "kernax.estimators.kernel_ridge",
    "kernax.estimators.one_class",
    "kernax.estimators.regressor",
    "kernax.estimators.svc",
    "kernax.estimators.svr",
    "kernax.fitting",
    "kernax.io.archive",
    "kernax.matrices.products",
    "kernax.mercer",
    "kernax.model",
    "kernax.tuning.gradient_search",
    "kernax.tuning.ridge_cv",
]
__version__ = "0.2.0"

from kernax import io, kernels, losses, plot
from kernax.estimators.classifier import KernelClassifier
from kernax.estimators.kernel_ridge import KernelRidge
from kernax.estimators.one_class import OneClassSVM
from kernax.estimators.regressor import KernelRegressor
from kernax.estimators.svc import SVC, NuSVC
from kernax.estimators.svr import SVR, NuSVR
from kernax.fitting import fit
from kernax.io.archive import load, save
from kernax.matrices.products import gram, matvec
from kernax.mercer import check_mercer
from kernax.model import Model
from kernax.tuning.gradient_search import GradientSearchCV
from kernax.tuning.ridge_cv import KernelRidgeCV

__all__ = [
    "SVC",
    "SVR",
    "GradientSearchCV",
    "KernelClassifier",
    "KernelRegressor",
    "KernelRidge",
    "KernelRidgeCV",
    "Model",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "check_mercer",
    "fit",
    "gram",
    "io",
    "kernels",
    "load",
    "losses",
    "matvec",
    "plot",
    "save",
]
