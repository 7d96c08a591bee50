from .data import read_data as read_data
from .libsvm_model import read_libsvm_model as read_libsvm_model
from .libsvm_model import write_libsvm_model as write_libsvm_model
