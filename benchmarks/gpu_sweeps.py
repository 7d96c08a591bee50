"""Timing the sizes that the GPU path chooses beside those that it might have chosen."""

import functools
import itertools

import numpy as np

from benchmarks.contender import best_of_three, rbf_product


def tiles(n_features, setting, report):
    """The fused product's tiles, the chosen ones first and then those that differ least from them."""
    import jax

    from kernax.fused.matvec import fused_matvec
    from kernax.fused.tiling import Tiling, choose_tiling
    from kernax.kernels import RBF

    hardware, n_rows = setting.hardware(), setting.size(270336, 64)
    chosen = choose_tiling(hardware, n_features, is_light=True)
    tilings = sorted(
        itertools.starmap(Tiling, itertools.product((1, 2, 4), (32, 64, 128), (2, 3, 4))),
        key=lambda tiling: np.abs(np.log2(np.divide(tiling, chosen))).sum(),
    )
    X = np.random.default_rng(0).standard_normal((n_rows, n_features), np.float32)
    exact = rbf_product(X[:50], X, X[:, 0], 1 / n_features)
    operands = jax.device_put((RBF(np.float32(1 / n_features)), X, X, X[:, :1], np.int32([n_rows] * 2)))
    for tiling in tilings[: setting.size(12, 1)]:
        try:
            program = (
                jax.jit(functools.partial(fused_matvec, hardware, tiling=tiling)).lower(*operands).compile()
            )
        except ValueError as error:
            if tiling == chosen:
                raise
            report({"note": f"{tiling} does not fit: {str(error)[:80]}"})
            continue
        error = np.linalg.norm(program(*operands)[:50, 0] - exact) / np.linalg.norm(exact)
        warm = best_of_three(lambda program=program: program(*operands).block_until_ready())
        note = (
            f"{tiling}{' (chosen)' * (tiling == chosen)}: {n_rows**2 / warm:.2g} entries/s, error {error:.0e}"
        )
        report({"warm": warm, "note": note})


def working_sets(setting, report):
    """One working set of each size, solved to a hundredth of its gap by each method."""
    import jax

    from kernax._runtime.compiling import full_precision
    from kernax._runtime.hardware import using
    from kernax.solvers.dual.problem import Variables
    from kernax.solvers.dual.working_set import solve_working_set

    jax.config.update("jax_enable_x64", True)  # for every thread, since the interpreter has its own
    for length, is_fused in itertools.product(setting.size((1152, 576, 288), (288,)), (True, False)):
        X = np.random.default_rng(0).standard_normal((length, 8))
        block = np.exp(-((X[:, None] - X) ** 2).sum(-1) / 8).astype(np.float32)
        y, zeros = np.sign(X[:, 0] * X[:, 1]), np.zeros(length)
        box = np.minimum(10 * y, 0), np.maximum(10 * y, 0)
        variables = Variables(
            np.arange(length, dtype=np.int32), y, *box, zeros, zeros, zeros.astype(np.int32)
        )
        with using(setting.hardware()._replace(is_fused=is_fused)), full_precision():
            limits = np.float64(0.02), np.int32(setting.size(100 * length, 8))
            operands = jax.device_put((block, variables, zeros, y, *limits))
            solve = jax.jit(functools.partial(solve_working_set, n_groups=1))
            n_steps = int(solve(*operands)[1])
            warm = best_of_three(lambda solve=solve, operands=operands: int(solve(*operands)[1]))
        method = "fused SMO" if is_fused else "plain XLA"
        report({"warm": warm, "note": f"{length} variables, {method}: {n_steps / warm:.3g} steps/s"})
    jax.config.update("jax_enable_x64", False)
