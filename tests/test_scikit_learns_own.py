"""scikit-learn's own SVM and kernel ridge tests, run from its installed package on kernax's classes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

MODULES = ["svm.tests.test_svm", "svm.tests.test_sparse", "tests.test_kernel_ridge"]
KNOWN_DIFFERENCES = {
    "test_tweak_params": "writes the private _dual_coef_",
    "test_svc_raises_error_internal_representation": "writes the private _n_support",
    "test_negative_sample_weights_mask_all_samples": "exact wording",
    "test_negative_weights_svc_leave_just_one_label": "exact wording",
    "test_svc_nonfinite_params": "exact wording",
    "test_libsvm_convergence_warnings": "exact wording, on a problem that we solve within the limit",
    "test_timeout": "the same, on sparse input",
    "test_probability_raises_futurewarning": "we keep probability=",
    "test_svc_nusvc_probA_probB_deprecated": "we keep probA_ and probB_",
    "test_svr_errors": "we reject its misshapen kernel in fit, not in predict",
    "test_bad_input": "we predict on sparse rows after a dense fit",
    "test_custom_kernel_not_array_input": "its kernel is wrong unless both arguments are the same rows",
}


def pytest_configure(config):
    """This file is also the plugin that swaps the classes, in the process that the test below starts."""
    import sklearn.kernel_ridge
    import sklearn.svm

    import kernax

    for name in ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"):
        setattr(sklearn.svm, name, getattr(kernax, name))
    sklearn.kernel_ridge.KernelRidge = kernax.KernelRidge


@pytest.mark.parametrize("module", MODULES)
def test_only_the_known_differences_fail(module, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rfp",
        "--tb=line",
        "-p",
        Path(__file__).stem,
        "--pyargs",
    ]
    paths = [str(Path(__file__).parent), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.run(
        [*command, f"sklearn.{module}", "-k", "not linearsv and not liblinear"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    ).stdout
    assert re.search(r"\d+ passed", output) and " error" not in output.splitlines()[-1], output
    failed, passed = (
        set(re.findall(rf"^{word} \S*::(\w+)", output, re.MULTILINE)) for word in ("FAILED", "PASSED")
    )
    assert failed == KNOWN_DIFFERENCES.keys() & (failed | passed), output
