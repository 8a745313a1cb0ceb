import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_data import load_xray, load_xray_stack
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastcxr
from fastcxr import (
    DCV,
    HOG,
    KNN,
    SVM,
    BagOfFeatures,
    Calibrated,
    Codebook,
    Features,
    ImageError,
    SubspaceDiscriminant,
    Trees,
    kernels,
    make_recipe,
)
from fastcxr.model_selection.folds import assign_folds

IMAGE_TRANSFORMERS = [
    HOG(8, size=(48, 64)),
    fastcxr.ChestEmbedding(),
    fastcxr.LBP(size=50),
    fastcxr.Radiomics(size=50, zones=2),
    BagOfFeatures(5, size=(48, 64), encoding="pyramid"),
    Features([("hog", HOG(size=64)), ("vlad", BagOfFeatures(3, encoding="vlad", size=48)), ("fine", HOG(8, size=64))]),
]


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        DCV(),
        SVM(),
        SVM("rbf"),
        Calibrated(SVM()),
        Codebook(3),
        KNN(),
        SubspaceDiscriminant(3),
        Trees(3),
        fastcxr.KernelDCV(),
        fastcxr.MRMR(2),
        fastcxr.CFS(),
        fastcxr.LateFusion(),
        fastcxr.LinearRidge(),
        fastcxr.GRU(),
        fastcxr.Network(),
        fastcxr.SparseAutoencoder(4, epochs=5),
        fastcxr.Projection(),
        fastcxr.Projection("kernel-pca"),
        fastcxr.SparseSignature(C=1),
    ]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("transformer", IMAGE_TRANSFORMERS, ids=str)
class TestImageTransformers:
    @pytest.mark.parametrize(
        "check",
        [
            "check_estimator_cloneable",
            "check_estimator_repr",
            "check_no_attributes_set_in_init",
            "check_parameters_default_constructible",
            "check_get_params_invariance",
            "check_set_params",
            "check_mixin_order",
            "check_valid_tag_types",
        ],
    )
    def test_transformer_passes_data_independent_checks(self, transformer, check):
        getattr(estimator_checks, check)(type(transformer).__name__, transformer)

    def test_transform_accepts_all_input_types(self, transformer, study):
        paths = fastcxr.load_dataset(study).paths[:4]
        stack = np.stack([np.rint(fastcxr.read_image(path) * 255).astype(np.uint8) for path in paths])
        transformer = clone(transformer).fit(paths)
        expected = transformer.transform(paths)
        assert expected.dtype == np.float32
        series = pd.Series(paths, index=[9, 2, 0, 1], dtype="string")
        for X in (stack, list(stack), np.array(paths), series, series.to_frame(), iter(paths)):
            assert_array_equal(transformer.transform(X), expected)
        assert_array_equal(transformer.transform([stack[0], load_xray(0, (300, 211)), paths[2]])[::2], expected[::2])
        assert_array_equal(pickle.loads(pickle.dumps(transformer)).set_params(n_jobs=1).transform(paths), expected)
        assert transformer.transform([]).shape == (0, expected.shape[1])

    def test_get_feature_names_out_matches_pandas_columns(self, transformer):
        table = clone(transformer).set_output(transform="pandas").fit_transform(load_xray_stack(3))
        assert table.columns.is_unique
        assert table.columns.tolist() == clone(transformer).fit(load_xray_stack(3)).get_feature_names_out().tolist()

    def test_transform_error_identifies_invalid_image(self, transformer, tmp_path):
        transformer = clone(transformer).fit(load_xray_stack(3))
        for image, error, message in [
            (np.full((200, 200), np.nan), ImageError, "image 1: .*NaN"),
            (np.zeros((200, 5)), ImageError, "image 1: .*200 × 5"),
            (np.zeros((200, 200, 3)), ImageError, "image 1: .*colour"),
            (None, ImageError, "image 1: .*NoneType"),
            (tmp_path / "missing.png", FileNotFoundError, "missing.png"),
        ]:
            with pytest.raises(error, match=message):
                transformer.transform([load_xray(), image])
        for X in (load_xray(), "one.png"):
            with pytest.raises(ValueError, match="X must"):
                transformer.transform(X)


def test_hog_resizes_then_stretches_contrast():
    expected = kernels.hog(kernels.resize(load_xray_stack(2, 512), 400, stretch=True))
    assert_array_equal(HOG().transform(load_xray_stack(2, 512)), expected)


def test_hog_feature_names_encode_block_and_cell():
    image = np.zeros((64, 96))
    image[2:6, 88:] = 1
    for convention in ("dalal-triggs", "skimage"):
        hog = HOG(size=image.shape, convention=convention, norm="none")
        name = hog.get_feature_names_out()[hog.transform([image]).argmax()]
        assert name.startswith(("hog_block_x4_y0_cell_x1_y0", "hog_block_y0_x4_cell_y0_x1"))


def test_hog_accepts_path_column_in_column_transformer(study):
    table = pd.DataFrame({"file": fastcxr.load_dataset(study).paths[:3], "age": [1, 2, 3]})
    assert make_column_transformer((HOG(32), "file"), remainder="passthrough").fit_transform(table).shape == (3, 4357)


@pytest.mark.parametrize(
    "encode",
    [
        lambda y: y,
        lambda y: pd.Series(y, dtype="string"),
        lambda y: pd.Series(y, dtype="category"),
        lambda y: pd.Series(y == "opacity", dtype="boolean"),
        lambda y: y == "opacity",
        lambda y: np.where(y == "opacity", 7, -1),
        lambda y: pd.Series(np.where(y == "opacity", 7, -1), dtype=object),
        lambda y: y.tolist(),
    ],
)
def test_recipe_fit_accepts_all_label_types(study, encode, tmp_path):
    dataset = fastcxr.load_dataset(study)
    y = encode(np.array(dataset.role("label")))
    recipe = make_recipe("hog-dcv", size=128).fit(dataset.paths, y)
    assert (recipe.predict(dataset.paths) == np.asarray(y)).all()
    fastcxr.save_model(recipe, tmp_path / "model")
    assert_array_equal(fastcxr.load_model(tmp_path / "model").predict(dataset.paths), recipe.predict(dataset.paths))


def test_fit_reports_index_of_missing_label():
    with pytest.raises(fastcxr.InputError, match=r"y\[2\]"):
        DCV().fit(np.eye(4), pd.Series(["a", "b", None, "a"], dtype="string"))


def test_grid_search_routes_groups_to_calibrator(study, monkeypatch):
    dataset = fastcxr.load_dataset(study)
    group_counts = []

    def record_group_count(classes, groups, *args):
        group_counts.append(len(set(groups)))
        return assign_folds(classes, groups, *args)

    monkeypatch.setattr("fastcxr.models.calibration.assign_folds", record_group_count)
    grid = {"features__cell_size": [16, 32], "model__estimator__reducer__alpha": [0.08]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            make_recipe("hog-dcv", size=128), grid, cv=GroupKFold(2), scoring="roc_auc", error_score="raise"
        )
        search.fit(dataset.paths, dataset.role("label"), groups=dataset.role("patient"))
    assert group_counts == [20, 20, 20, 20, 40]
    restored = pickle.loads(pickle.dumps(search))
    assert_array_equal(restored.predict_proba(dataset.paths[:3]), search.predict_proba(dataset.paths[:3]))


def test_make_recipe_sets_parameters_by_short_name():
    recipe = make_recipe("hog-dcv", cell_size=8, alpha=0.2, C=3)
    assert (recipe[0].cell_size, recipe[1].estimator[0].alpha, recipe[1].estimator[1].C) == (8, 0.2, 3)
    with pytest.raises(fastcxr.InputError, match=r"'cell'.*cell_size"):
        make_recipe("hog-dcv", cell=8)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
@pytest.mark.parametrize("n_features", [4, 50])
def test_svm_decision_function_returns_minimum_pairwise_margin(kernel, n_features, rng):
    y = np.arange(90) % 3
    X = rng.standard_normal((90, n_features)) + y[:, None] * 0.5
    X -= X.mean(axis=0)
    m01, m02, m12 = (
        SVC(kernel=kernel, gamma=1 / n_features, coef0=1, decision_function_shape="ovo")
        .fit(X, y)
        .decision_function(X)
        .T
    )
    expected = np.minimum([m01, -m01, -m02], [m02, m12, -m12]).T
    assert_allclose(SVM(kernel).fit(X + 9, y).decision_function(X + 9), expected, atol=2e-2)


def test_predict_proba_is_calibrated_when_dcv_overfits(rng):
    y = (rng.random(2400) < 0.3).astype(int)
    X = rng.standard_normal((2400, 500)) + 0.11 * y[:, None]
    probabilities = Calibrated(make_pipeline(DCV(), SVM())).fit(X[:400], y[:400]).predict_proba(X[400:])[:, 1]
    assert probabilities.std() > 0.15
    for tertile in np.array_split(np.argsort(probabilities), 3):
        assert probabilities[tertile].mean() == pytest.approx(y[400:][tertile].mean(), abs=0.08)


def test_calibrated_uses_groups_to_prevent_overconfidence(rng):
    patients = np.repeat(np.arange(60), 4)
    y, X = patients % 2, rng.standard_normal((60, 600))[patients] + 0.3 * rng.standard_normal((240, 600))
    model = Calibrated(make_pipeline(DCV(), SVM()))
    assert model.fit(X, y).slope_ > 2 * model.fit(X, y, groups=patients).slope_
    assert np.abs(model.predict_proba(rng.standard_normal((100, 600))) - 0.5).mean() < 0.15


def test_calibrated_requires_two_groups_per_class(rng):
    y, groups = list("aabbcc"), [1, 2, 2, 3, 3, 1]
    model = Calibrated(make_pipeline(DCV(), SVM()))
    assert_allclose(model.fit(rng.random((6, 20)), y, groups=groups).predict_proba(rng.random((2, 20))).sum(axis=1), 1)
    with pytest.raises(fastcxr.InputError, match=r"'a'.* 1 "):
        model.fit(rng.random((6, 20)), y, groups=[1, 1, 2, 3, 4, 5])


def test_transform_accepts_bytes_files_pil_images_and_nchw_batches(study):
    paths = fastcxr.load_dataset(study).paths[:2]
    hog, data = HOG(size=64), [Path(path).read_bytes() for path in paths]
    pil_images = [Image.open(io.BytesIO(item)) for item in data]
    batch = np.stack(pil_images)[:, None]
    for X in (
        data,
        list(map(io.BytesIO, data)),
        pil_images,
        [item.convert("P") for item in pil_images],
        batch,
        [*batch],
    ):
        assert_array_equal(hog.transform(X), hog.transform(paths))
    with pytest.raises(ImageError, match="masked"):
        hog.transform(np.ma.masked_greater(batch[:, 0], 99))
    with pytest.raises(fastcxr.InputError, match="list"):
        hog.transform(data[0])


@pytest.mark.deep
def test_transform_accepts_torch_tensors():
    import torch

    batch = torch.from_numpy(load_xray_stack(3) / np.float32(255))[:, None].requires_grad_()
    assert_allclose(HOG().transform(batch), HOG().transform(load_xray_stack(3)), atol=1e-3)


@pytest.mark.slow
def test_transform_keeps_native_size_if_size_is_none(study, tmp_path):
    hog, images = HOG(size=None), [load_xray(0, (64, 96)), load_xray(1, (80, 50))]
    for image in images:
        assert_array_equal(hog.transform([image]), HOG(size=image.shape).transform([image]))
    with pytest.raises(ImageError, match=r"image 1: .*size=None"):
        hog.transform(images)
    expected = [fastcxr.LBP(size=image.shape).transform([image])[0] for image in images]
    assert_array_equal(fastcxr.LBP(size=None).transform(images), expected)

    expected = fastcxr.predict(fastcxr.train(study, make_recipe("hog-dcv", size=200)), study).p_clear
    fastcxr.extract(study, tmp_path / "store", size=None)
    for data, recipe in [(study, make_recipe("hog-dcv", size=None)), (tmp_path / "store", "hog-dcv")]:
        fastcxr.save_model(fastcxr.train(data, recipe), tmp_path / "model")
        assert_allclose(fastcxr.predict(fastcxr.load_model(tmp_path / "model"), study).p_clear, expected, atol=1e-4)
    assert fastcxr.evaluate(study, make_recipe("bof", size=None, n_words=3), folds=2).metrics["auc"]["value"] > 0


def test_radiomics_preserves_aspect_ratio_of_selected_mask_label():
    y, x = np.mgrid[:600, :300]
    labels = (np.hypot(y - 300, x - 150) < 100) + 2 * (y < 50)
    table = pd.DataFrame({"path": [load_xray(0, (600, 300))], "mask": [labels.astype(np.uint8)]})
    radiomics = fastcxr.Radiomics(mask_column="mask", mask_label=1).set_output(transform="pandas")
    assert radiomics.transform(table).original_shape2D_Elongation.item() == pytest.approx(1, abs=0.01)
    stretched = radiomics.set_params(true_shape=False).transform(table)
    assert stretched.original_shape2D_Elongation.item() == pytest.approx(0.5, abs=0.01)
