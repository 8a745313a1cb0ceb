import cv2
import numpy as np
import pytest
from sample_data import COVID_AND_NORMAL, load_real_dataset, load_xray, load_xray_stack, requires_real_data
from sklearn.cluster import KMeans

import fastcxr
from fastcxr import BagOfFeatures, Codebook, kernels
from fastcxr.base import encode_classes
from fastcxr.features.vocabulary import select_strongest_descriptors

TOPIC = "Bag of features"

faiss = pytest.importorskip("faiss")


@pytest.fixture(scope="module")
def descriptors():
    return kernels.grid_surf(load_xray_stack(40)).reshape(-1, 64)


def test_grid_surf(compare_timing):
    from mahotas.features import surf

    image = load_xray(5)
    # mahotas drops points near the border, so it gets a larger image that also yields 10,000 descriptors.
    larger = load_xray(5, 880)
    assert len(surf.dense(larger, 8)) == len(kernels.grid_surf(image))
    peers = {"mahotas, which also finds orientations": lambda: surf.dense(larger, 8)}
    compare_timing("Grid SURF, 10,000 descriptors", lambda: kernels.grid_surf(image), peers, 100, 5)


def test_integral_image(compare_timing):
    image = load_xray(5, 1024)
    output, opencv_output = kernels.integral_image(image), cv2.integral(image, sdepth=cv2.CV_64F)
    peers = {"OpenCV, to float64": lambda: cv2.integral(image, opencv_output, cv2.CV_64F)}
    compare_timing("Integral image 1024²", lambda: kernels.integral_image(image, out=output), peers, 100)


@pytest.mark.parametrize(("k", "d"), [(200, 64), (16, 32), (16, 256), (4096, 32), (4096, 256)])
def test_assign_words(compare_timing, descriptors, k, d):
    pool = descriptors.reshape(-1, d)
    x, words = pool[-10_000:], Codebook(k, init="random", max_iter=3).fit(pool[:40_000]).cluster_centers_
    index, kmeans = faiss.IndexFlatL2(d), KMeans(k, init=words, max_iter=1).fit(words)
    index.add(words)
    peers = {"faiss": lambda: index.search(x, 1), "scikit-learn": lambda: kmeans.predict(x)}
    compare_timing(
        f"Nearest of {k:,} words, 10,000 × {d}", lambda: kernels.assign_words(x, words), peers, 5 if k > 1000 else 50
    )


def test_kmeans(compare_timing, descriptors):
    initial_centres = Codebook(200, max_iter=1, init="random").fit(descriptors).cluster_centers_
    inertias = []

    def fit_faiss():
        faiss.Kmeans(64, 200, niter=50, max_points_per_centroid=10**6).train(
            descriptors, init_centroids=initial_centres
        )

    def fit_scikit_learn(algorithm):
        inertias.append(
            KMeans(200, init=initial_centres, max_iter=50, tol=0, algorithm=algorithm).fit(descriptors).inertia_
        )

    peers = {
        "faiss": fit_faiss,
        "scikit-learn": lambda: fit_scikit_learn("lloyd"),
        "scikit-learn, Elkan's algorithm": lambda: fit_scikit_learn("elkan"),
    }
    codebook = compare_timing(
        "k-means, 400,000 × 64, 200 words, 50 rounds",
        lambda: Codebook(init=initial_centres, max_iter=50, tol=0).fit(descriptors),
        peers,
        3,
        1,
    )
    assert codebook.n_iter_ == 50
    assert codebook.inertia_ == pytest.approx(inertias[0], rel=1e-3)


@pytest.mark.parametrize("name", ["grid_surf", "assign_words", "Codebook.fit"])
def test_kernel_on_two_threads(compare_timing, descriptors, name):
    images, words = load_xray_stack(100), descriptors[::2000]
    run_kernel = {
        "grid_surf": lambda n_threads: kernels.grid_surf(images, n_threads=n_threads),
        "assign_words": lambda n_threads: kernels.assign_words(descriptors, words, n_threads=n_threads),
        "Codebook.fit": lambda n_threads: Codebook(init=words, max_iter=50, tol=0, n_jobs=n_threads).fit(descriptors),
    }[name]
    compare_timing(
        f"`{name}`, two threads",
        lambda: run_kernel(2),
        {"one thread": lambda: run_kernel(1)},
        2 if "fit" in name else 10,
    )


class FaissBagOfFeatures(BagOfFeatures):
    """The same SURF, sampling and classifier, with faiss for k-means and assignment."""

    def learn(self, images, y):
        kmeans = faiss.Kmeans(64, self.n_words, niter=self.max_iter, max_points_per_centroid=10**6)
        kmeans.train(
            descriptors := select_strongest_descriptors(self, images, encode_classes(y)[1], np.random.default_rng(0))
        )
        self.words_, self.n_descriptors_ = kmeans.centroids, len(descriptors)

    @property
    def _vocabulary(self):
        return self

    def assign(self, descriptors, labels):
        labels[:] = faiss.knn(descriptors, self.words_, 1)[1][:, 0]


@requires_real_data
def test_evaluate(compare_timing, monkeypatch):
    """Both implementations run faiss's default of 25 iterations, without early stopping."""
    dataset, parameters, iteration_counts = load_real_dataset(COVID_AND_NORMAL), {"max_iter": 25, "tol": 0}, []
    recipe, faiss_recipe = (
        fastcxr.make_recipe("bof").set_params(features=extractor_type(**parameters))
        for extractor_type in (BagOfFeatures, FaissBagOfFeatures)
    )
    fit = Codebook.fit
    monkeypatch.setattr(Codebook, "fit", lambda self, X: (fit(self, X), iteration_counts.append(self.n_iter_))[0])
    peers = {"the same steps on faiss": lambda: fastcxr.evaluate(dataset, faiss_recipe, folds=3)}
    compare_timing(
        "`evaluate`, `bof`, 596 images, 3 folds", lambda: fastcxr.evaluate(dataset, recipe, folds=3), peers, 1
    )
    assert set(iteration_counts) == {25}
