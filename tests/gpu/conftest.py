"""These tests stand apart from the others: see gpu.mk for how they are run."""

import warnings

import jax
import pytest

from kernax._runtime.hardware import HOPPER, Hardware


def pytest_addoption(parser):
    # Mosaic GPU keeps to the first card that it compiles for, so each card needs its own process.
    parser.addoption("--card", default="h100", help="the card to compile for, from tests/gpu/cards.py")


def pytest_ignore_collect(config):
    """The other suites leave this folder out."""
    return None if config.getoption("confcutdir") else True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skips((yield))


def _without_skips(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Nothing here may skip: {report.longrepr}"
    return report


@pytest.fixture
def card(request):
    from cards import CARDS  # it needs the CUDA compiler, which the interpreter's tests do not

    return CARDS[request.config.getoption("card")]


@pytest.fixture
def plain():
    """The real GPU or, without one, a CPU that takes an H100's code paths."""
    hardware = Hardware.of(None)
    capability = hardware.capability if hardware.is_gpu else HOPPER
    return hardware._replace(is_gpu=True, is_fused=False, capability=capability)


@pytest.fixture
def fused(plain, capfd):
    """The same with the fused kernels, which must pass their trials and, if interpreted, meet no race."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The fused")
        yield plain._replace(is_fused=True)
    assert "RACE DETECTED" not in capfd.readouterr().out  # JAX 0.12 raises, but 0.11 only prints


@pytest.fixture
def float64():
    """For every thread, since the interpreter has its own."""
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
