"""A folder that lets a killed fit go on.

A fit is a fixed sequence of solver runs. The folder holds the latest state of each, so a resumed fit
repeats only the work between the runs, and ends exactly where the first would have.
"""

import hashlib
import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from scipy import sparse

from kernax import __version__
from kernax._arrays import chunks, on_host
from kernax._files import replacing

SECONDS_BETWEEN_SAVES = 2.0
# Saving may take this share of a fit's time.
SAVING_SHARE = 0.05


def fingerprint(*values: Any) -> str:
    """A digest of data and settings: arrays, sparse matrices, pytrees, functions and plain values."""
    digest = hashlib.sha256(__version__.encode())

    def is_optimizer(value: Any) -> bool:
        return isinstance(value, optax.GradientTransformation)

    for path, leaf in jax.tree.leaves_with_path(values, is_leaf=is_optimizer):
        digest.update(jax.tree_util.keystr(path).encode())
        if is_optimizer(leaf):  # its settings show only in the program that it makes
            point = np.zeros(1, np.float32)
            leaf = str(jax.make_jaxpr(leaf.update)(point, leaf.init(point), point))
        if sparse.issparse(leaf):
            leaf = fingerprint(
                leaf.shape, *(getattr(leaf.tocsr(), part) for part in ("data", "indices", "indptr"))
            )
        elif hasattr(leaf, "to_numpy"):
            leaf = leaf.to_numpy()
        if getattr(leaf, "ndim", 0) == 0:
            digest.update(getattr(leaf, "__qualname__", repr(leaf)).encode())
            continue
        digest.update(f"{leaf.shape}{leaf.dtype}".encode())
        for rows in chunks(len(leaf), leaf[:1].size, 2**22):
            part = on_host(leaf[rows])
            digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
    digest.update(_kinds(jax.tree.structure(values, is_leaf=is_optimizer)).encode())
    return digest.hexdigest()


def _kinds(structure: Any) -> str:
    """The classes and static fields in a pytree, without the addresses that differ between processes."""
    kind, fixed = structure.node_data() or (type(None), None)
    fields = (
        [getattr(value, "__qualname__", value) for value in fixed or ()] if isinstance(fixed, tuple) else []
    )
    return f"{kind.__name__}{fields}({','.join(map(_kinds, structure.children()))})"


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
            f"The checkpoint in {self.folder} is from other data, other settings or another version of "
            "kernax. Choose a new folder, or delete this one to start afresh."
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
        with np.load(self._path) as arrays:
            saved = [arrays[f"arr_{number}"] for number in range(len(arrays))]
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
