"""MNIST with two kinds of prior knowledge: a digit's slant and its exact position do not matter.

Images are deskewed, and the SVM is refitted on shifted copies of its support vectors, the "virtual
support vectors" of Schölkopf, Burges and Vapnik (1996). The test set is used only to report errors.
"""

import argparse
import itertools
import time

import numpy as np
from scipy import ndimage
from sklearn.datasets import fetch_openml, load_digits

import kernax


def load(source):
    """The training images and labels, and then the test ones."""
    if source == "small":
        X, y = load_digits(return_X_y=True)
        X = ndimage.zoom(X.reshape(-1, 8, 8), (1, 2, 2), order=1).reshape(len(X), -1)
        return X[:700], y[:700], X[700:], y[700:]
    if source == "openml":
        X, y = fetch_openml("mnist_784", version=1, return_X_y=True, as_frame=False)
        return X[:60000], y[:60000], X[60000:], y[60000:]
    with np.load(source) as arrays:
        return [arrays[name] for name in ("X_train", "y_train", "X_test", "y_test")]


def deskew(image):
    """Shear the ink upright and centre it, blur it a little, and give it unit length."""
    places = np.indices(image.shape).reshape(2, -1)
    spread = np.cov(places, aweights=image.ravel())
    shear = np.array([[1, 0], [spread[0, 1] / spread[0, 0], 1]])
    offset = np.average(places, axis=1, weights=image.ravel()) - shear @ (np.array(image.shape) - 1) / 2
    upright = ndimage.gaussian_filter(ndimage.affine_transform(image, shear, offset, order=1), 0.5)
    return upright / np.linalg.norm(upright)


def flat(images):
    return images.reshape(len(images), -1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "source", nargs="?", default="openml", help="openml, small, or an .npz like the benchmarks'"
)
X, y, X_test, y_test = load(parser.parse_args().source)
start, side = time.perf_counter(), round(X.shape[1] ** 0.5)
images, test_images = (
    np.array([deskew(row.reshape(side, side)) for row in part.astype(np.float32)]) for part in (X, X_test)
)

few, others = slice(len(y) // 5), slice(len(y) // 5, len(y) // 2)
candidates = [kernax.SVC(C=10, gamma=gamma).fit(flat(images[few]), y[few]) for gamma in (1, 2, 3)]
model = max(candidates, key=lambda candidate: candidate.score(flat(images[others]), y[others]))


def test_error():
    return 1 - model.score(flat(test_images), y_test)


model.fit(flat(images), y)
print(f"γ = {model.gamma}, deskewed: {test_error():.2%} test error")

support, shifts = model.support_, list(itertools.product([-1, 0, 1], repeat=2))
virtual = np.concatenate([np.roll(images[support], shift, axis=(1, 2)) for shift in shifts])
model.fit(flat(virtual), np.tile(y[support], len(shifts)))
print(f"With {len(virtual):,} virtual support vectors: {test_error():.2%} test error")
print(f"{time.perf_counter() - start:.0f} s in all")
