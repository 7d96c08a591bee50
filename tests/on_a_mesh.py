"""One process of a job that shares its rows among devices. It follows the recipe in the manual."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from problems import regression

import kernax
from kernax.kernels import RBF
from kernax.losses import EpsilonInsensitive, Squared


def results(mesh):
    X, y = regression(2400)
    X, new = X.astype(np.float32), X[:40] + 0.1
    if mesh is not None:
        own = np.array_split(np.arange(len(X)), jax.process_count())[jax.process_index()]
        X, y = (
            jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("hosts")), part[own])
            for part in (X, y)
        )
    kernel, tube = RBF(0.3), EpsilonInsensitive(0.1)
    models = {
        "sgd": kernax.fit(kernel, tube, X, y, n_centers=64),
        "dual": kernax.fit(kernel, tube, X, y, solver="exact"),
        "cg": kernax.fit(kernel, Squared(), X, y, solver="exact"),
        "falkon": kernax.fit(kernel, Squared(), X, y, solver="exact", n_centers=64),
    }
    assert all(model.converged for model in models.values())
    found = {name: model(new) for name, model in models.items()} | {
        "matvec": kernax.matvec(kernel, X, new, new[:, 0])
    }
    if jax.process_count() == 1:
        svr = kernax.SVR().fit(X, y)
        assert svr.device_ == "cpu:0,1,2,3,4" or mesh is None
        assert getattr(X, "_npy_value", None) is None, "X was copied to the host"
        found["estimator"] = svr.predict(X)[:40]
    else:
        found["estimator"] = kernax.SVR(device=mesh).fit(*regression(2400)).predict(regression(2400)[0][:40])
    return found


if __name__ == "__main__":
    address, n_processes, number, output = sys.argv[1:]
    if int(n_processes) > 1:
        jax.distributed.initialize(address, int(n_processes), int(number), coordinator_bind_address=address)
    np.savez(output, **results(jax.make_mesh((jax.device_count(),), ("hosts",))))
