"""Starting a large problem from separate solutions on cells of neighbours (Hsieh, Si and Dhillon, 2014).

Cells are cheap to solve, and between them they find nearly all of the support vectors. What is left for
the whole problem is mostly to mend the seams.
"""

from collections.abc import Callable, Sequence

import numpy as np

from kernax.matrices.neighbours import as_points, halve
from kernax.matrices.source import Source
from kernax.solvers.dual.batch import Outcome
from kernax.solvers.dual.problem import Problem

# A fixed number, so that problems which share a program have cells which do too.
N_CELLS = 8
# Cells are solved to this share of the gap that they start with. The seams would undo any more.
CELL_PROGRESS = 0.1


def started_from_cells(
    problem: Problem, source: Source, solve: Callable[[Sequence[Problem]], list[Outcome]]
) -> Problem:
    """The problem from its cells' solutions, if it is long and has no start of its own."""
    rows = problem.variables.row[: len(problem.start) - problem.has_slack]
    if len(rows) <= source.machine.hardware.sizes.longest_cell or problem.start.any():
        return problem
    points = as_points(source.kernel, source.rows, source.index[rows])
    # In its first order, a cell's rows are still shuffled. Each cell has a copy of the slack variable.
    slack = np.arange(len(rows), len(problem.start))
    cells = [
        np.append(np.sort(members), slack)
        for members in halve(points, np.arange(len(rows)), -(-len(rows) // N_CELLS))
    ]
    low, high = np.quantile(problem.variables.y, [0.1, 0.9])
    loose = problem._replace(tol=max(problem.tol, CELL_PROGRESS * (high - low)))
    parts = [started_from_cells(loose.part(cell), source, solve) for cell in cells]
    start = np.zeros_like(problem.start)
    for cell, outcome in zip(cells, solve(parts), strict=True):
        start[cell] += outcome.coef
    return problem.starting_at(start)
