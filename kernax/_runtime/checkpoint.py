"""A folder that lets a killed fit go on.

A fit is a fixed sequence of solver runs. The folder holds the latest state of each, so a resumed fit
repeats only the work between the runs, and ends exactly where the first would have.
"""

import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kernax._runtime.files import replacing

SECONDS_BETWEEN_SAVES = 2.0
# Saving may take this share of a fit's time.
SAVING_SHARE = 0.05


class Checkpoint:
    def __init__(self, folder: str | os.PathLike, identity: str) -> None:
        self.folder, self.identity = Path(folder), identity
        self._run = 0
        self._save_at = time.perf_counter() + SECONDS_BETWEEN_SAVES
        label = self.folder / "fingerprint"
        if self.folder.is_file():
            raise ValueError(f"checkpoint must name a folder, but {folder} is a file. Choose another path.")
        if not label.exists() or label.read_bytes() != identity.encode():
            if any(self.folder.glob("run-*.npz")):
                raise self._refusal()
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(label) as file:
                file.write(identity.encode())

    def _refusal(self) -> ValueError:
        return ValueError(
            f"The checkpoint in {self.folder} is from other data, other settings, other code or another "
            "version of kernax. Choose a new folder, or delete this one to start afresh."
        )

    @property
    def _path(self) -> Path:
        return self.folder / f"run-{self._run:05}.npz"

    def resume(self, start: Any) -> Any:
        """The next run's saved state, or else `start`."""
        self._run += 1
        if not self._path.exists():
            return start
        leaves, structure = jax.tree.flatten(start)
        with open(self._path, "rb") as file:
            try:
                arrays = np.load(file)
                saved = [arrays[f"arr_{number}"] for number in range(len(arrays))]
            except Exception as error:  # zipfile and NumPy each meet damage in ways of their own
                raise ValueError(
                    f"The checkpoint file {self._path} is cut short or damaged ({type(error).__name__}). "
                    "Delete it, and the fit will repeat only that part of its work."
                ) from error
        if list(map(np.shape, saved)) != list(map(np.shape, leaves)):
            raise self._refusal()
        return jax.tree.unflatten(structure, saved)

    def offer(self, state: Any, is_needed: bool) -> None:
        """Save the state if it `is_needed`, or if the last save was long enough ago."""
        began = time.perf_counter()
        if (is_needed or began >= self._save_at) and jax.process_index() == 0:
            with replacing(self._path) as file:
                np.savez(file, *jax.tree.leaves(state))
            ended = time.perf_counter()
            self._save_at = ended + max(SECONDS_BETWEEN_SAVES, (ended - began) / SAVING_SHARE)
