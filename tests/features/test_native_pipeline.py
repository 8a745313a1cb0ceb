"""The native pipeline gives the defined values, whatever the grouping, and Python features run beside it."""

import os
import pickle
from functools import cache

import naive_features
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcxr
from fastcxr import HOG, LBP, AlignedFeatures, draw_phantom, find_lungs, kernels
from fastcxr.anatomy.cascade import load_cascade
from fastcxr.exceptions import InputError
from fastcxr.features.probes import Border, OutsideLungs, Thumbnail
from fastcxr.io import filesystem
from fastcxr.io.image.types import ImageStatus
from fastcxr.kernels.internal import (
    FeatureStep,
    NativePipeline,
    compute_native_feature,
    make_hog_feature,
    make_source_image,
)

pytestmark = pytest.mark.native


def make_batch_extractor(*extractors):
    return fastcxr.Features([]).make_batch_extractor(compute_hashes=True, extra_extractors=extractors)


@cache
def make_mixed_images():
    """Return 15 images, so that groups have every tile height, with every pixel type and an elongated one."""
    images = [draw_phantom(patient, size=120)[: 120 - patient] for patient in range(11)]
    first = images[0]
    return [
        *images,
        first.astype(np.uint16) * 16,
        first * 3.0 - 7,
        first.astype(np.float32).T,
        np.pad(first, [(0,), (60,)]),
    ]


class MeanFeature(fastcxr.Feature):
    def feature_names(self):
        return ["mean"]

    def describe(self, image):
        if not image.any():
            raise fastcxr.ImageError("The image is constant.")
        return [image.mean()]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("size", [128, 384])
def test_aligned_features_match_definition(size):
    batch_extractor = make_batch_extractor(features := AlignedFeatures(size=size))
    image = batch_extractor.loader.load_image(pixels := draw_phantom(2, opacity=1, size=300)[:277])
    expected = naive_features.compute_aligned_features(image.prepared[features.view], image.lungs)
    # The square root amplifies the rounding of a vote that is nearly zero.
    assert_allclose(batch_extractor.extract_batch([pixels]).features[0], expected, atol=5e-4)


@pytest.mark.usefixtures("every_isa")
def test_perceptual_hash_matches_definition():
    pixels = draw_phantom(4, size=300)[:, :271]
    [perceptual_hash] = make_batch_extractor().extract_batch([pixels]).perceptual_hashes
    assert_allclose(perceptual_hash, naive_features.compute_perceptual_hash(pixels, find_lungs(pixels)), atol=5e-5)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(
    ("points", "radius", "method", "code_count"),
    [(8, 1, "uniform", 10), (9, 2.5, "default", 2**9), (17, 2, "ror", 2**17)],
)
def test_lbp_features_match_definition(rng, points, radius, method, code_count):
    image, grid = rng.random((601, 131), dtype=np.float32), (2, 7)  # more than one band, and unequal cells
    [values] = LBP(points, radius, method=method, grid=grid, size=None).transform([image])
    view = kernels.resize(image, image.shape, stretch=True)
    expected = naive_features.compute_lbp_histograms(view, grid, points, radius, method, code_count)
    assert_array_equal(values, expected.ravel().astype(np.float32))


def test_probes_equal_kernels_on_masked_views():
    pixels = draw_phantom(1, size=300)[:250]
    batch_extractor = make_batch_extractor(Border(), OutsideLungs(), Thumbnail())
    [values] = batch_extractor.extract_batch([pixels]).features
    border, outside, thumbnail = np.split(values, batch_extractor.bounds[1:-1])

    view = kernels.resize(pixels, 400, stretch=True)
    assert_array_equal(thumbnail, kernels.resize(view, 8).ravel())
    view[50:350, 50:350] = 0
    assert_array_equal(border[border > 0], (expected := kernels.hog(view))[expected > 0])
    view = kernels.resize(pixels, 200, stretch=True)
    left, top, right, bottom = np.rint(np.multiply(find_lungs(pixels).box, [200 / 300, 200 / 250] * 2)).astype(int)
    view[top:bottom, left:right] = 0
    assert_array_equal(outside, kernels.hog(view))


@pytest.mark.usefixtures("every_isa")
def test_lung_finder_does_not_depend_on_grouping():
    finder, images = load_cascade("lungs-1").finder, list(map(make_source_image, make_mixed_images()[:7]))
    assert_array_equal(finder.locate(images), np.concatenate([finder.locate([image]) for image in images]))


def test_extract_batch_does_not_depend_on_grouping():
    batch_extractor = make_batch_extractor(HOG(size=64), AlignedFeatures(size=128), MeanFeature(size=40))
    expected = batch_extractor.extract_batch(make_mixed_images(), 1, isolate_rows=True)
    for n_jobs in (1, 3):
        batch = batch_extractor.extract_batch(make_mixed_images(), n_jobs)
        assert_array_equal(batch.features, expected.features)
        assert_array_equal(batch.perceptual_hashes, expected.perceptual_hashes)
        assert batch.outcomes == expected.outcomes


def test_extract_batch_gives_same_values_for_prepared_images():
    batch_extractor = make_batch_extractor(HOG(align="lungs"), AlignedFeatures(), LBP(), Border(), OutsideLungs())
    images = make_mixed_images()[-4:]
    prepared_images = list(map(batch_extractor.loader.load_image, images))
    assert_array_equal(*(batch_extractor.extract_batch(sources).features for sources in (images, prepared_images)))


def test_extract_batch_fails_only_invalid_rows_of_a_group(tmp_path):
    batch_extractor = make_batch_extractor(HOG(size=64), MeanFeature(size=40))
    valid, calls = make_mixed_images()[0], []
    sources = [valid, np.full((50, 50), np.nan), valid, np.zeros((50, 50)), tmp_path / "missing.png", b"text", valid]
    batch = batch_extractor.extract_batch(sources, 1, lambda row, _, image: calls.append((row, image is not None)))

    is_valid = np.array([source is valid for source in sources])
    assert calls == list(enumerate(is_valid))
    assert [record.status is ImageStatus.OK for record in batch.outcomes] == is_valid.tolist()
    assert_array_equal(batch.features[is_valid], batch_extractor.extract_batch([valid] * 3).features)
    assert np.isnan(batch.features[~is_valid]).all()
    assert not batch.perceptual_hashes[~is_valid].any()


def test_transform_calls_describe_of_a_subclass():
    class DoubledHOG(HOG):
        def describe(self, image):
            return 2 * super().describe(image)

    class CoarseHOG(HOG):
        cell_size = 32

    images = make_mixed_images()[:2]
    assert_array_equal(DoubledHOG().transform(images), 2 * HOG().transform(images))
    assert CoarseHOG().get_native_feature().length == HOG(32).n_features


def test_transform_follows_set_params_after_a_run():
    hog, images = HOG(size=64), make_mixed_images()[:2]
    hog.transform(images)
    assert_array_equal(hog.set_params(bins=4).transform(images), HOG(size=64, bins=4).transform(images))


def test_batch_extractor_is_picklable_after_a_run():
    batch_extractor, images = make_batch_extractor(HOG(size=64), AlignedFeatures()), make_mixed_images()[:1]
    expected = batch_extractor.extract_batch(images).features
    assert_array_equal(pickle.loads(pickle.dumps(batch_extractor)).extract_batch(images).features, expected)


def test_native_pipeline_rejects_mismatched_arguments():
    feature, images = make_hog_feature((32, 32)), [make_source_image(np.zeros((9, 9)))]
    with pytest.raises(InputError):
        compute_native_feature(feature, np.zeros((64, 64)))
    with pytest.raises(InputError):
        NativePipeline([FeatureStep(feature, ((64, 64), False), 0, 0)], [])
    with pytest.raises(InputError):
        NativePipeline([], [((32, 32), True)]).run(images, None)
    pipeline = NativePipeline([FeatureStep(feature, ((32, 32), False), 0, 0)], [])
    for shape, row in [((1, feature.length - 1), 0), ((1, feature.length), 1)]:
        with pytest.raises(InputError):
            pipeline.run(images, None, (np.zeros(shape, np.float32),), [row])


@pytest.mark.skipif(os.name != "posix", reason="Windows uses Python's file functions")
def test_read_small_file_reads_only_small_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    contents = {"empty": b"", "é": b"a\0b", "limit": bytes(2**20), "large": bytes(2**20 + 1)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    paths = [tmp_path / name for name in [*contents, "pipe", "missing", ".", "é\0"]]
    filesystem.start_readahead([*paths, None, b"bytes"])
    assert list(map(filesystem.read_small_file, paths)) == [*contents.values()][:3] + [None] * 5
