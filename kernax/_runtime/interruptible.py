"""Long calls into LAPACK and BLAS, during which Python would not notice Ctrl-C."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def interruptible[Result](work: Callable[[], Result]) -> Result:
    """Wait for NumPy `work` in another thread. After Ctrl-C it runs on, and its result is dropped."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)
