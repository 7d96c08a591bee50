"""How the fused product is cut up for a card."""

from typing import NamedTuple

from kernax._runtime.hardware import HOPPER, Hardware

# The rows that tensor cores take at once.
STRIP = 64
# The most columns of V that one program serves. More than this would spill registers.
BROADEST = 10


class Tiling(NamedTuple):
    n_strips: int
    """The strips of X that share each tile of Z, which divides the traffic from the L2 cache."""
    width: int
    """The rows of Z in a tile."""
    n_stages: int
    """The tiles of Z that are in shared memory, or on their way to it."""

    @property
    def height(self) -> int:
        return self.n_strips * STRIP


def choose_tiling(hardware: Hardware, n_features: int, is_light: bool, breadth: int = 1) -> Tiling:
    """The largest tiles that spill no registers and let several programs share a multiprocessor.

    Light work is a short formula and one or two vectors. These sizes come from the compiler's figures,
    and `make bench-gpu` times the alternatives.
    """
    if not is_light:
        return Tiling(1, 32, 3)
    if hardware.capability != HOPPER:  # X is in registers
        return Tiling(2 if n_features <= 16 else 1, 64 if n_features <= 64 else 32, 2)
    if n_features <= 16:  # the formula takes the time, and more programs hide its latency
        return Tiling(2, 64, 3)
    if n_features <= 32 and breadth == 1:
        return Tiling(2, 128, 2)
    return Tiling(2 if n_features <= 64 else 1, 64, 2)
