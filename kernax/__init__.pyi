from . import io as io
from . import kernels as kernels
from . import losses as losses
from . import plot as plot
from .estimators.classifier import KernelClassifier as KernelClassifier
from .estimators.kernel_ridge import KernelRidge as KernelRidge
from .estimators.regressor import KernelRegressor as KernelRegressor
from .estimators.svc import SVC as SVC
from .estimators.svc import NuSVC as NuSVC
from .estimators.svr import SVR as SVR
from .estimators.svr import NuSVR as NuSVR
from .estimators.svr import OneClassSVM as OneClassSVM
from .fitting import fit as fit
from .io.archive import load as load
from .io.archive import save as save
from .matrices.products import gram as gram
from .matrices.products import matvec as matvec
from .mercer import check_mercer as check_mercer
from .model import Model as Model
from .tuning.gradient_search import GradientSearchCV as GradientSearchCV
from .tuning.ridge_cv import KernelRidgeCV as KernelRidgeCV

__version__: str
