"""Accuracy, confidence and input handling of the lung finder."""

import hashlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import DATA_DIRECTORY, load_xray

import fastcxr
from fastcxr import draw_phantom, find_lungs, kernels
from fastcxr.anatomy.cascade import WEIGHTS_DIRECTORY, load_cascade
from fastcxr.anatomy.finder import DEFAULT_WEIGHTS, fill_polygons, locate_lungs, warp_affine
from fastcxr.exceptions import ParameterError

pytestmark = pytest.mark.native

RELEASED_HASHES = {
    "heart-1": "b0691ae5907692bec7ec6499192689a222671bf063cc1e2e05c4c2e4986c66df",
    "lungs-1": "542672428fd8d203d70b699cded90ad8f402f80801fa6660d0372d925d506af6",
    "view-1": "af1e33fdd9d641267ec951cfabc1b26c62bcd62abf3455db10b1644e567f6189",
}

NON_CHEST_TRANSFORMS = {
    "inverted": lambda image, rng: 255 - image,
    "upside down": lambda image, rng: np.rot90(image, 2),
    "flipped": lambda image, rng: image[::-1],
    "rotated left": lambda image, rng: np.rot90(image),
    "rotated right": lambda image, rng: np.rot90(image, 3),
    "mask": lambda image, rng: find_lungs(image).mask > 0,
    "label mask": lambda image, rng: find_lungs(image).mask,
    "thresholded": lambda image, rng: image > np.median(image),
    "uniform noise": lambda image, rng: rng.random(image.shape),
    "sparse noise": lambda image, rng: rng.random(image.shape) < 0.01,
    "smooth noise": lambda image, rng: cv2.GaussianBlur(rng.random(image.shape), (0, 0), rng.uniform(2, 12)),
    "shuffled": lambda image, rng: rng.permutation(image.ravel()).reshape(image.shape),
}


def compute_dice(a, b):
    return 2 * np.sum((a > 0) & (b > 0)) / (np.sum(a > 0) + np.sum(b > 0))


@pytest.fixture(scope="module")
def images():
    return [draw_phantom(i, opacity=i % 2, size=128 + 3 * i) for i in range(20)]


def test_weights_files_match_released_hashes():
    """Saved models refer to weights by name, so new weights need a new file name."""
    files = list(WEIGHTS_DIRECTORY.iterdir())
    assert {file.stem: hashlib.sha256(file.read_bytes()).hexdigest() for file in files} == RELEASED_HASHES
    assert all(file.stat().st_size < 3e6 for file in files)


@pytest.mark.usefixtures("every_isa")
def test_locate_lungs_matches_reference_affine():
    lungs = locate_lungs(draw_phantom(3, opacity=1, size=200), "lungs-1")
    assert_allclose(lungs.affine, [[156.559, 0.915, 21.184], [-5.861, 140.209, 23.859]], atol=0.02)


@pytest.mark.parametrize("name", ["lungs-99", "../weights/lungs-1"])
def test_locate_lungs_rejects_unknown_weights(name):
    with pytest.raises(ParameterError, match=re.escape(name)):
        locate_lungs(load_xray(), name)


def test_find_lungs_segments_phantoms_with_high_confidence(images):
    for image in [*images, draw_phantom(size=700)]:
        lungs = find_lungs(image)
        assert lungs.confidence > 0.8
        # Points in the right lung, left lung, spine, chest wall, neck and abdomen of every phantom.
        x, y = (np.array([(0.3, 0.7, 0.5, 0.06, 0.3, 0.3), (0.45, 0.45, 0.3, 0.5, 0.08, 0.93)]) * len(image)).astype(
            int
        )
        assert lungs.mask[y, x].tolist() == [1, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("transform_name", NON_CHEST_TRANSFORMS)
def test_find_lungs_has_low_confidence_for_non_chest_images(images, rng, transform_name):
    assert sum(find_lungs(NON_CHEST_TRANSFORMS[transform_name](image, rng)).sure for image in images) <= 1


@pytest.mark.parametrize("shape", [(1, 1), (2, 500), (31, 31), (32, 32), (900, 33)])
def test_locate_lungs_returns_valid_result_for_degenerate_images(rng, shape):
    ramp = np.arange(np.prod(shape), dtype=float).reshape(shape)
    for pixels in (np.zeros(shape, np.uint8), np.full(shape, 7.5), np.full(shape, np.nan), rng.random(shape), ramp):
        lungs = locate_lungs(pixels)
        assert not lungs.sure
        assert lungs.mask.shape == shape
        assert pixels[lungs.box[1] : lungs.box[3], lungs.box[0] : lungs.box[2]].size
        assert np.isfinite(lungs.aligned_outline).all()


def test_lungs_attributes_are_consistent():
    lungs = find_lungs(load_xray(1, (300, 380)))
    assert (lungs.mask.dtype, lungs.mask.shape, lungs.outline.shape) == (np.uint8, (300, 380), (2, 32, 2))
    rows, columns = np.nonzero(lungs.mask)
    assert_allclose(lungs.box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=4)
    mean = load_cascade(DEFAULT_WEIGHTS).mean_outline
    assert_allclose([mean.min(axis=0), mean.max(axis=0)], np.array([[12, 12], [244, 244]]) / 256, atol=1e-6)
    assert_allclose(lungs.aligned_outline.reshape(-1, 2).mean(axis=0), mean.mean(axis=0), atol=1e-9)
    assert (
        compute_dice(
            warp_affine(lungs.mask > 0, lungs.affine, 128) > 0.5, fill_polygons(128 * lungs.aligned_outline, 128)
        )
        > 0.99
    )
    with pytest.raises(ValueError, match="read-only"):
        lungs.outline[0] = 0


def test_find_lungs_is_invariant_to_dtype_range_and_resolution():
    image = load_xray(2, 512)
    expected = find_lungs(image).outline / 512
    for converted in (
        image.astype(np.uint16) * 16,
        image / np.float32(255),
        image * 8.0 - 1000,
        image.astype(np.int16) - 99,
    ):
        assert_allclose(find_lungs(converted).outline / 512, expected, atol=1e-4)
    for shape in [(256, 256), (1500, 1100)]:
        assert np.abs(find_lungs(kernels.resize(image, shape)).outline / shape[::-1] - expected).mean() < 0.003


def test_find_lungs_is_equivariant_to_cropping():
    image = load_xray(2, 400)
    assert compute_dice(find_lungs(image[10:370, 20:390]).mask, find_lungs(image).mask[10:370, 20:390]) > 0.96


def test_locate_lungs_is_thread_safe(images):
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(
            [lungs.outline for lungs in pool.map(locate_lungs, images * 3)],
            [locate_lungs(image).outline for image in images] * 3,
        )


def test_find_lungs_accepts_all_source_types_and_rejects_invalid_images(tmp_path):
    cv2.imwrite(str(path := tmp_path / "image.png"), load_xray())
    for source in (path, path.read_bytes(), load_xray()[None]):
        assert_allclose(find_lungs(source).outline, find_lungs(load_xray()).outline, atol=0.02)
    path.write_text("not an image")
    for source, message in [
        (path, "image.png"),
        (np.zeros((50, 50, 3)), r"\(50, 50, 3\)"),
        (np.full((50, 50), np.inf), "NaN"),
    ]:
        with pytest.raises(fastcxr.ImageError, match=message):
            find_lungs(source)


def test_find_lungs_does_not_import_large_dependencies():
    program = "import sys, numpy, fastcxr; fastcxr.find_lungs(numpy.eye(40)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "sklearn", "pandas", "matplotlib", "torch", "cv2"} & set(loaded)


@pytest.mark.real_data
def test_find_lungs_has_high_confidence_for_real_images():
    paths = fastcxr.load_dataset(DATA_DIRECTORY / "cxr" / "manifest.csv").paths[::4]
    assert np.mean([not find_lungs(path).sure for path in paths]) <= 0.015


@pytest.mark.parametrize(("shape", "offset"), [((300, 520), (30, 250)), ((256, 456), (0, 0)), ((600, 260), (300, 2))])
def test_find_lungs_ignores_uniform_margins(shape, offset):
    image = draw_phantom(3, size=256)
    frame = np.zeros(shape, np.uint8)
    frame[offset[0] : offset[0] + 256, offset[1] : offset[1] + 256] = image
    assert_allclose(find_lungs(frame).outline - offset[::-1], find_lungs(image).outline, atol=4)
