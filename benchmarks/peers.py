"""The peers' own environment. scikit-learn-intelex cannot be imported on the Python that kernax needs."""

import functools
import os
import platform
import subprocess
import sys

# It is built for these processors alone.
SVMS = ("sklearnex", "sklearn") if platform.machine() in ("x86_64", "AMD64") else ("sklearn",)


@functools.cache
def python():
    """Its interpreter. A missing peer would flatter kernax, so it ends the run."""
    path = os.environ.get("KERNAX_PEERS", ".venv-peers/bin/python")
    imports = ", ".join([*(f"{library}.svm" for library in SVMS), "himalaya"])
    try:
        subprocess.run([path, "-c", f"import {imports}"], check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            f"{path} cannot import {imports}. Run `make peers`, or point KERNAX_PEERS at another Python."
        )
    return path
