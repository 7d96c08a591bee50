"""Files: LIBSVM's data and models, and kernax's own format."""

__lazy_modules__ = ["kernax.io.data", "kernax.io.libsvm_model"]

from kernax.io.data import read_data
from kernax.io.libsvm_model import read_libsvm_model, write_libsvm_model

__all__ = ["read_data", "read_libsvm_model", "write_libsvm_model"]
