"""The named cases: data, preprocessing, estimator and parameters."""

from typing import NamedTuple


class Case(NamedTuple):
    data: str
    estimator: str
    parameters: dict
    scale: str = "standard"
    rows: int | None = None
    positive: tuple[int, ...] | None = None
    """If given, these labels against the rest."""
    has_peers: bool = True

    @property
    def is_regression(self):
        return self.estimator in ("SVR", "KernelRidge")


def svc(data, C, gamma, **options):
    return Case(data, "SVC", {"C": C, "gamma": gamma}, **options)


def svr(data, gamma):
    return Case(data, "SVR", {"C": 10, "gamma": gamma, "epsilon": 0.1})


def ridge(data, alpha, gamma):
    return Case(data, "KernelRidge", {"kernel": "rbf", "alpha": alpha, "gamma": gamma}, rows=15000)


CASES = {
    "pendigits": svc("pendigits", 10, 0.0625),
    "letter": svc("letter", 16, 4, scale="minmax"),
    "magic": svc("magic", 10, 0.1),
    "ijcnn1": svc("ijcnn1", 10, 0.05),
    "codrna": svc("codrna", 10, 0.125),
    "covtype-60k": svc("covtype", 10, 0.075, rows=60000, positive=(1,)),
    "mnist": svc("mnist", 10, 0.02, scale="pixels"),
    "mnist-odd-30k": svc("mnist", 10, 0.02, scale="pixels", rows=30000, positive=(1, 3, 5, 7, 9)),
    "a9a": svc("a9a", 1, 0.05, scale="none"),
    "a9a-standardised": svc("a9a", 1, 0.005),
    "mnist-standardised": svc("mnist", 10, 1 / 784),
    "embeddings": svc("embeddings", 10, 1, scale="none", positive=(0, 2, 4, 6, 8)),
    "w8a": svc("w8a", 10, 0.02, scale="none"),
    "news20": svc("news20", 10, 0.5, scale="none"),
    "abalone": svr("abalone", 0.1),
    "california": svr("california", 0.125),
    "kin40k": svr("kin40k", 0.125),
    "protein": svr("protein", 1),
    "magic-200": svc("magic", 10, 0.1, rows=200),
    "letter-1000": svc("letter", 10, 0.0625, rows=1000),
    "california-1500": svr("california", 0.125)._replace(rows=1500),
    "ridge-california": ridge("california", 0.1, 0.125),
    "ridge-kin40k": ridge("kin40k", 0.01, 0.125),
    "ridge-protein-stiff": ridge("protein", 0.001, 0.11),
    "ridge-kin40k-2gb": Case(
        "kin40k",
        "KernelRidge",
        {"kernel": "rbf", "alpha": 0.01, "gamma": 0.125, "memory_budget": "2GB"},
        has_peers=False,
    ),
    "sgd-covtype": Case(
        "covtype",
        "KernelClassifier",
        {"C": 10, "gamma": 0.25, "n_centers": 2048, "random_state": 0},
        positive=(1,),
    ),
}
