"""What every estimator does around a fit: its parameters, copies, device, checkpoint and seed."""

import contextlib
import copy
import os
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.sharding import Mesh
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval

from kernax._runtime.checkpoint import Checkpoint
from kernax._runtime.fingerprint import fingerprint
from kernax._runtime.hardware import DeviceChoice, Hardware, choose_hardware, using
from kernax.matrices.predictor import Expansion
from kernax.solvers.driver import Progress

POSITIVE: Any = Interval(Real, 0, None, closed="neither")
NON_NEGATIVE: Any = Interval(Real, 0, None, closed="left")
COUNT: Any = Interval(Integral, 1, None, closed="left")
# A model file adds these attributes, which a new fit outdates.
FROM_FILES = ("feature_indices_", "noise_scale_", "density_marks_", "_label_order")


class Estimator(BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, list]] = {
        "memory_budget": [POSITIVE, str, None],
        "verbose": ["verbose", None],
        "device": [str, jax.Device, Mesh, None],
        "max_time": [POSITIVE, None],
        "checkpoint": [str, os.PathLike, None],
    }
    memory_budget: float | str | None
    verbose: bool | None
    device: DeviceChoice
    max_time: float | None
    checkpoint: str | os.PathLike | None
    random_state: Any
    _expansion: Expansion

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Keep a constructor's `locals()` untouched, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def __getstate__(self) -> dict[str, Any]:
        """Devices cannot be pickled, so their name stands in."""
        state = dict(super().__getstate__())
        if isinstance(self.device, jax.Device | Mesh):
            state["device"] = Hardware.of(self.device).name
        return state

    def __sklearn_clone__(self) -> Self:
        # The copy has the device's name, which, unlike the device, can be copied deeply.
        return BaseEstimator.__sklearn_clone__(copy.copy(self)).set_params(device=self.device)

    @contextlib.contextmanager
    def _fitting(self, X: Any, *other_data: Any, resumable: bool = True) -> Iterator[Progress]:
        """Check the parameters, and allow float64. A fit that fails leaves the estimator as it was."""
        self._validate_params()
        before = dict(vars(self))
        try:
            for name in FROM_FILES if resumable else ():
                self.__dict__.pop(name, None)
            hardware = choose_hardware(self.device, _if_array(X))
            self.device_ = hardware.name
            with jax.enable_x64(True), using(hardware):
                checkpoint = self._open_checkpoint(X, other_data) if resumable else None
                with Progress(self.verbose, self.max_time, checkpoint) as progress:
                    yield progress
        except BaseException:
            self.__dict__ = before
            raise

    def _open_checkpoint(self, X: Any, other_data: Any) -> Checkpoint | None:
        if self.checkpoint is None:
            return None
        start = (
            self._expansion.coef if getattr(self, "warm_start", 0) and hasattr(self, "_expansion") else None
        )
        identity = fingerprint(type(self).__name__, self._settings_for(X), X, other_data, start)
        return Checkpoint(self.checkpoint, identity)

    def _settings_for(self, X: Any) -> dict[str, Any]:
        """Whatever decides the model, besides the data."""
        settings = self.get_params(deep=False)
        # These may change from one try to the next.
        for name in "checkpoint", "max_time", "verbose", "device":
            del settings[name]
        if isinstance(settings.get("random_state"), np.random.RandomState):
            settings["random_state"] = settings["random_state"].get_state()
        return settings

    def _draw_seed(self, progress: Progress) -> int:
        """Without a `random_state`, a fit that may be resumed takes its seed from its data."""
        if self.random_state is None and progress.checkpoint:
            return int(progress.checkpoint.identity[:7], 16)
        return int(check_random_state(self.random_state).randint(2**31))

    def _hardware_to_predict(self, X: Any) -> Hardware:
        try:
            return choose_hardware(self.device, _if_array(X)).local
        except ValueError:  # the model was fitted on a device that this machine lacks
            return Hardware.current().local


def _if_array(X: Any) -> Any:
    return X if isinstance(X, jax.Array) else None
