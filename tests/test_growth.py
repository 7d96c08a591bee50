"""When a growing model counts as having levelled off."""

import numpy as np
import pytest

from kernax.training.growth import _has_levelled


@pytest.mark.parametrize("n_outliers", [0, 5, 1000])
@pytest.mark.parametrize(("last_gain", "is_level"), [(0.1, False), (1e-4, True)])
def test_outliers_do_not_decide_whether_growth_has_levelled(n_outliers, last_gain, is_level):
    constant = np.abs(np.random.default_rng(0).normal(size=5000))
    unexplained = np.where(np.arange(5000) < n_outliers, 1e5, 0)
    losses = [unexplained + share * constant for share in (1, 0.5, 0.5 - last_gain)]
    assert _has_levelled(losses, np.ones(5000)) == is_level
