"""The record of how a fit is done."""

import dataclasses
import enum

from kernax._runtime.machine import MEGABYTE
from kernax._runtime.progress import Progress


class Method(enum.StrEnum):
    STEPS = "stochastic steps"
    STREAMED_STEPS = "streamed stochastic steps"
    SMO = "SMO"
    JOINT_HINGE = "moves between classes"
    NEWTON = "Newton's method"
    CG = "conjugate gradients"
    CHOLESKY = "a Cholesky factorisation"
    EIGENVALUES = "an eigendecomposition"
    LEAST_SQUARES = "linear least squares"


class BasisKind(enum.StrEnum):
    """What the solution has one coefficient for."""

    ROWS = "rows"
    CENTERS = "centres"
    FEATURES = "features"


class Storage(enum.StrEnum):
    RECOMPUTED = "recomputed when needed"
    CACHED = "cached by column"
    STORED = "computed once and stored"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a model is fitted, and why. Print it to read it."""

    method: Method
    reason: str
    basis: BasisKind
    size: int
    """The number of rows, centres or features."""
    centers_limit: str
    """What decided that number."""
    tol: float
    """The gap at which the fit has converged."""
    aim: float
    """The gap that the solver works towards. A gradient may need less than `tol`."""
    max_iter: int | None
    allowed_rounding: float
    """The relative error that float32 kernel values may have. Zero means that they are float64 throughout."""
    budget: int
    memory: tuple[tuple[str, int], ...] = ()
    """Each use of the budget, with its bytes."""
    storage: Storage = Storage.RECOMPUTED
    room: int = 0
    """The most bytes that kernel values may take."""
    block: int | None = None
    """The length of the blocks in which centres are preconditioned."""
    rank: int = 0
    """That of a low-rank preconditioner."""
    has_cells: bool = False
    """Whether SMO may start from separate fits on cells of neighbours."""
    is_rough: bool = False
    """Whether SMO stands in for stochastic steps, and so stops at a duality gap like theirs."""
    grows: bool = False
    """Whether `size` is only the first of several."""
    fallback: "Plan | None" = None
    """What goes on if this does not converge."""

    @property
    def is_exact(self) -> bool:
        return self.method not in (Method.STEPS, Method.STREAMED_STEPS)

    @property
    def title(self) -> str:
        return f"{self.method} on {self.size:,} {self.basis}"

    def uses_cells(self, progress: Progress) -> bool:
        """Such a start is a poor model until its seams are mended, so a fit with a deadline has none."""
        return self.has_cells and not progress.is_timed

    def __repr__(self) -> str:
        unit = "iterations" if self.is_exact else "epochs"
        uses = ", ".join(f"{use} {_megabytes(size)}" for use, size in self.memory)
        lines = {
            "Method": self.title + " at first" * self.grows,
            "Why": self.reason,
            "Centres": self._describe_centers(),
            "Precision": "float32 where that is accurate, else float64"
            if self.allowed_rounding
            else "float64",
            "Kernel values": self.storage,
            "Stops": f"at a {'duality ' * self.is_rough}gap of {self.aim:g}"
            + (f", or after {self.max_iter:,} {unit}" if self.max_iter else ""),
            "Fallback": self.fallback and self.fallback.title,
            "Memory": f"{uses or 'little'}, of a budget of {_megabytes(self.budget)}",
        }
        return "\n".join(f"{name + ':':<15}{text}" for name, text in lines.items() if text)

    def _describe_centers(self) -> str | None:
        if self.basis != BasisKind.CENTERS:
            return None
        if self.grows:
            return "more are added for as long as the loss on held-out rows falls"
        return f"decided by {self.centers_limit}" + (f", in blocks of {self.block:,}" if self.block else "")


def _megabytes(size: int) -> str:
    return f"{-(-size // MEGABYTE):,} MB"
