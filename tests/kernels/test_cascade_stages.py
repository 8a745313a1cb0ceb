"""The native stages of shape regression."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcxr import kernels
from fastcxr.exceptions import InputError
from fastcxr.kernels.internal import DenseLayer, Stage, run_stages

pytestmark = pytest.mark.native

RING = 0.2 * np.exp(2j * np.pi * np.arange(32) / 32)
MEAN = np.r_[RING + 0.25 + 0.5j, RING + 0.75 + 0.5j].view(float).reshape(64, 2)
GRID, STRIPS = (0, 1.3, 48, 32, 8, 8), (1, 0.3, 16, 128, 2, 4)


def make_random_layers(rng, *shapes):
    return [
        DenseLayer(
            rng.integers(-128, 128, (inputs, outputs), np.int8),
            rng.uniform(0, 0.002 / inputs**0.5, outputs).astype(np.float32),
            rng.normal(0, 0.02, (rows, outputs)).astype(np.float32),
        )
        for rows, inputs, outputs in shapes
    ]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("size", [(2, 3), (37, 61), (160, 160)])
@pytest.mark.parametrize(
    ("view", "shapes"),
    [
        (GRID, [(1, 192, 192), (1, 320, 64), (1, 64, 128)]),
        (STRIPS, [(32, 64, 64), (1, 2176, 128)]),
        ((1, 0.5, 16, 64, 4, 16), [(2, 64, 128), (1, 384, 128)]),
    ],
)
def test_stage_run_matches_reference(rng, size, view, shapes):
    image, layers = rng.random(size, np.float32), make_random_layers(rng, *shapes)
    outline = 40 * (MEAN + rng.normal(0, 0.02, MEAN.shape)) @ [[1, 0.1], [-0.2, 1.2]] - 7
    inputs, moved = Stage(MEAN, view, layers).run(image, outline)

    observed, frame = naive.sample_stage_view(image.astype(float), outline, MEAN, view)
    votes = kernels.hog(observed, view[4:], block_size=1, bins=8, signed=True, norm="none")
    assert_allclose(inputs[:-128] ** 2, votes / votes.mean(), atol=1e-3, rtol=1e-3)
    aligned = (outline - frame[:, 2]) @ np.linalg.inv(frame[:, :2]).T
    assert_allclose(inputs[-128:], 32 * (aligned - MEAN).ravel(), atol=1e-5)
    assert_allclose(
        moved, outline + naive.compute_stage_output(inputs, layers).reshape(64, 2) @ frame[:, :2].T, atol=1e-4
    )


@pytest.mark.usefixtures("every_isa")
def test_run_stages_applies_stages_in_order_and_returns_score(rng):
    image, stage = rng.random((50, 50)), Stage(MEAN, GRID, make_random_layers(rng, (1, 192, 64), (1, 192, 128)))
    scorer_layers = make_random_layers(rng, (32, 64, 64), (1, 2176, 64))
    outline, score = run_stages([stage, stage], Stage(MEAN, STRIPS, scorer_layers), image, 50 * MEAN)
    assert_array_equal(outline, stage.run(image, stage.run(image, 50 * MEAN)[1])[1])
    assert score == pytest.approx(
        naive.compute_stage_output(Stage(MEAN, STRIPS).run(image, outline)[0], scorer_layers)[0], abs=1e-5
    )


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("view", [GRID, STRIPS])
def test_stage_run_stays_in_bounds_for_diverged_outline(rng, view):
    for scale in (0, 1e-9, 1e30, np.inf, np.nan):
        inputs, _ = Stage(MEAN, view).run(rng.random((20, 20)), scale * rng.normal(size=(64, 2)))
        assert np.isfinite(inputs[:-128]).all()


def test_stage_run_rejects_nan():
    with pytest.raises(InputError, match="from 0 to 1"):
        Stage(MEAN, GRID).run(np.full((9, 9), np.nan), MEAN)


def test_stage_rejects_mismatched_layer_shapes(rng):
    for shapes in ([(1, 191, 64)], [(1, 192, 60)], [(1, 192, 64), (1, 64, 128)]):
        with pytest.raises(InputError, match=r"layer \d has int8 weights of shape"):
            Stage(MEAN, GRID, make_random_layers(rng, *shapes))
