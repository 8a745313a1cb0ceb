"""Attribution maps: their sum, their position in the image, and the cases that have none."""

import copy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import logit
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline

import fastcxr
from fastcxr.anatomy.finder import Lungs
from fastcxr.features.contributions import compute_contribution_grid, is_locatable
from fastcxr.linalg.samples import Samples
from fastcxr.workflows.attribution import AttributionMethod, resolve_labels
from fastcxr.workflows.attribution.geometry import resample_contributions

SIZE = 128
IMAGE_COUNT = 24
SITES = [(0.3, 0.35), (0.7, 0.35), (0.29, 0.6)]  # (x, y) of an opacity, as fractions of the phantom's side


def draw_opacity(patient, site=None):
    """Return a phantom with a round opacity at `site`."""
    image = fastcxr.draw_phantom(patient, size=SIZE).astype(float)
    if site:
        y, x = (np.indices(image.shape) + 0.5) / SIZE
        image += 90 * np.exp(-((x - site[0]) ** 2 + (y - site[1]) ** 2) / (2 * 0.045**2))
    return image.clip(0, 255).astype(np.uint8)


def find_peak(attribution):
    y, x = np.unravel_index(attribution.map.argmax(), attribution.map.shape)
    return (np.array([x, y]) + 0.5) / attribution.map.shape[::-1]


@pytest.fixture(scope="module")
def table():
    """Phantoms whose `site` is 0 without an opacity, and else one more than its index in SITES."""
    sites = np.arange(IMAGE_COUNT) % 4
    images = [draw_opacity(patient, site and SITES[site - 1]) for patient, site in enumerate(sites)]
    hospitals = np.array(["north", "south"])[np.arange(IMAGE_COUNT) // 4 % 2]
    return pd.DataFrame({"path": images, "site": sites, "age": 30 + 5 * sites + np.arange(24), "hospital": hospitals})


def fit_recipe(table, name="hog-dcv", **parameters):
    return fastcxr.make_recipe(name, **parameters).fit(table, np.where(table.site > 0, "Lung opacity", "clear"))


@pytest.fixture(scope="module")
def aligned_model(table):
    return fit_recipe(table, "aligned")


@pytest.fixture(scope="module")
def findings_model(table):
    findings = pd.DataFrame({"Upper_Right": table.site == 1, "Upper left": table.site == 2, "rare": table.index == 3})
    head = fastcxr.CalibratedFindings(fastcxr.LinearRidge())
    return Pipeline([("features", fastcxr.HOG(8, size=64)), ("model", head)]).fit(table, findings)


def compute_log_odds_difference(model, table, label):
    """Return the log-odds of the second row of `table`, minus those of the mean features with its covariates."""
    features = model[0].transform(table)
    matrix = np.asarray(features, dtype=np.float64)
    rows = np.stack([matrix.mean(axis=0), matrix[1]])
    X = Samples(rows, table.iloc[[1, 1]]) if isinstance(features, Samples) else rows
    if label is None:
        return np.diff(model[-1].predict_unbounded(X))[0]
    return np.diff(logit(model[-1].predict_proba(X)[:, list(model.classes_).index(label)]))[0]


@pytest.mark.parametrize(
    ("parameters", "method"),
    [
        ({}, "WEIGHTS"),
        ({"convention": "skimage", "cell_size": (12, 10), "block_size": (2, 3)}, "WEIGHTS"),
        ({"reducer": "none", "classifier": "ridge", "clinical": "age"}, "WEIGHTS"),
        ({"reducer": "pca", "classifier": "logistic", "features": "hog,lbp"}, "WEIGHTS"),
        ({"reducer": "lda", "classifier": "ridge"}, "WEIGHTS"),
        ({"reducer": PCA(4, whiten=True), "classifier": "linear-svm"}, "WEIGHTS"),
        ({"reducer": fastcxr.MRMR(8), "classifier": "ridge", "features": "lbp"}, "WEIGHTS"),
        ({"reducer": "pca", "classifier": "medium-gaussian-svm"}, "LINEARIZATION"),
        ({"reducer": "none", "classifier": "network"}, "LINEARIZATION"),
        ({"classifier": "coarse-tree"}, "LINEARIZATION"),
    ],
    ids=str,
)
def test_compute_attribution_sums_to_difference_from_training_mean(table, parameters, method):
    model = fit_recipe(table, size=64, **parameters)
    attribution = fastcxr.compute_attribution(model, table[1:2], "Lung opacity")
    assert attribution.method is attribution._replace(label=None).method is AttributionMethod[method]
    expected = compute_log_odds_difference(model, table, "Lung opacity")
    assert attribution.map.sum() == pytest.approx(expected, abs=1e-3)
    assert attribution.remainder == pytest.approx(0, abs=1e-4)
    assert_allclose(fastcxr.compute_attribution(model, table[1:2], "clear").map, -attribution.map, atol=1e-6)


@pytest.mark.parametrize("reducer", ["none", "dcv"])
def test_compute_attribution_locates_each_of_several_classes(table, reducer):
    classifier = "svm" if reducer == "dcv" else "ridge"
    model = fastcxr.make_recipe("hog-dcv", size=64, cell_size=8, reducer=reducer, classifier=classifier).fit(
        table, table.site
    )
    attribution = fastcxr.compute_attribution(model, table[1:2])
    assert attribution.label == 1
    assert attribution.map.sum() == pytest.approx(compute_log_odds_difference(model, table, 1), abs=1e-3)
    for label, site in enumerate(SITES, 1):
        assert_allclose(find_peak(fastcxr.compute_attribution(model, draw_opacity(100, site), label)), site, atol=0.1)


def test_compute_attribution_explains_the_requested_finding(table, findings_model):
    for label, name, site in [("upper right", "Upper_Right", SITES[0]), (" UPPER  LEFT", "Upper left", SITES[1])]:
        attribution = fastcxr.compute_attribution(findings_model, draw_opacity(100, site), label)
        assert attribution.label == name
        assert_allclose(find_peak(attribution), site, atol=0.1)
        total = fastcxr.compute_attribution(findings_model, table[1:2], label).map.sum()
        assert total == pytest.approx(compute_log_odds_difference(findings_model, table, name), abs=1e-3)
    with pytest.raises(fastcxr.ParameterError, match="'Upper_Right', 'Upper left'"):
        fastcxr.compute_attribution(findings_model, table[1:2], "lower")
    with pytest.raises(fastcxr.NoAttributionError, match="rare"):
        fastcxr.compute_attribution(findings_model, table[1:2], "rare")


@pytest.mark.parametrize("sign", [1, -1])
def test_compute_attribution_follows_the_sign_of_a_regression(table, sign):
    head = fastcxr.CalibratedScore(fastcxr.RidgeRegressor())
    model = Pipeline([("features", fastcxr.HOG(8, size=64)), ("model", head)]).fit(table, sign * (table.site == 1))
    attribution = fastcxr.compute_attribution(model, table[1:2])
    assert attribution.map.sum() == pytest.approx(compute_log_odds_difference(model, table, None), abs=1e-4)
    held_out = fastcxr.compute_attribution(model, draw_opacity(100, SITES[0]))
    assert_allclose(find_peak(held_out._replace(map=sign * held_out.map)), SITES[0], atol=0.1)


def test_compute_attribution_compares_harmonised_features_with_their_mean(table):
    model = fit_recipe(table, size=64, harmonise="hospital", reducer="none", classifier="ridge")
    combat, ridge = (step for _, step in model[-1].estimator_.steps)
    features = model[0].transform(table)
    deviation = combat.transform(features)[1] - np.asarray(features).mean(axis=0)
    expected = model[-1].slope_ * (ridge.coef_[1] - ridge.coef_[0]) @ deviation
    assert fastcxr.compute_attribution(model, table[1:2], "clear").map.sum() == pytest.approx(expected, abs=1e-3)
    with pytest.raises(fastcxr.InputError, match="hospital"):
        fastcxr.compute_attribution(model, table.path[1])


def test_compute_attribution_of_chest_features_uses_the_feature_map(table):
    model = fit_recipe(table, "chest")
    padded = table[1:2].assign(path=[np.pad(table.path[1], 8, "edge")])  # so that the aligned view is inside the image
    attribution = fastcxr.compute_attribution(model, padded, "Lung opacity")
    deviation = model[0].transform(padded)[0] - model[0].transform(table).mean(axis=0)
    coefficients = model[-1].estimator_[-1].coef_
    expected = model[-1].slope_ * (coefficients[0] - coefficients[1]) @ deviation
    assert (attribution.method, attribution.map.shape) == (AttributionMethod.FEATURE_MAP, (224, 224))
    assert attribution.map.sum() + attribution.remainder == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("baseline", [-5.0, 5.0])
def test_compute_contribution_grid_is_zero_on_the_background_of_a_feature_map(baseline):
    feature_map, expected = np.ones((2, 4, 4)), np.zeros((4, 4))
    feature_map[0, 1, 2], expected[1, 2] = 9, 1
    extractor = SimpleNamespace(compute_feature_map=lambda image: feature_map)
    grid = compute_contribution_grid(extractor, None, np.array([2.0, 1.0]), np.full(2, baseline))
    np.testing.assert_allclose(grid, expected)


def test_compute_attribution_reports_columns_without_location_as_remainder(table, aligned_model):
    image = np.pad(table.path[1], 8, "edge")
    attribution = fastcxr.compute_attribution(aligned_model, image, "clear")
    deviation = aligned_model[0].transform([image])[0] - aligned_model[0].transform(table).mean(axis=0)
    terms = aligned_model[-1].slope_ * np.diff(aligned_model[-1].estimator_[-1].coef_, axis=0)[0] * deviation
    is_outline = np.char.startswith(aligned_model[0].feature_names(), "outline")
    assert attribution.map.sum() == pytest.approx(terms[~is_outline].sum(), abs=1e-3)
    assert attribution.remainder == pytest.approx(terms[is_outline].sum(), abs=1e-3)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("change", ["none", "rotation", "margin", "pixel aspect"])
def test_compute_attribution_locates_opacity_in_original_image(aligned_model, tmp_path, change, site):
    image, (x, y), dpi = Image.fromarray(draw_opacity(100, site)), site, (72, 72)
    if change == "rotation":
        image, angle = image.rotate(10, Image.BILINEAR), np.radians(10)
        x, y = 0.5 + np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) @ [x - 0.5, y - 0.5]
    elif change == "margin":
        image, x = Image.fromarray(np.pad(np.asarray(image), ((0, 0), (SIZE, 0)))), (1 + x) / 2
    elif change == "pixel aspect":
        image, dpi = image.resize((SIZE, 2 * SIZE)), (72, 144)
    image.save(tmp_path / "image.png", dpi=dpi)
    attribution = fastcxr.compute_attribution(aligned_model, tmp_path / "image.png", "lung opacity")
    assert attribution.map.shape == attribution.image.shape
    assert attribution.map.shape[0] * image.width == attribution.map.shape[1] * image.height
    assert_allclose(find_peak(attribution), (x, y), atol=0.07)


def test_resample_contributions_inverts_the_alignment(aligned_model):
    extractor = aligned_model[0]
    image = extractor.make_batch_extractor().loader.load_image(np.pad(draw_opacity(100), ((0, 20), (40, 0)), "edge"))
    affine = np.array([[80.0, -30, 50], [20, 90, 10]])
    image = image._replace(lungs=Lungs(image.lungs.outline, affine, 1.0, image.pixels.shape))
    grid = np.zeros((14, 14))
    grid[3, 9] = 2
    resampled = resample_contributions(grid, image, extractor.view, image.pixels.shape)
    centroid = (np.indices(resampled.shape)[::-1] + 0.5).reshape(2, -1) @ resampled.ravel() / 2
    assert_allclose(centroid, affine @ [9.5 / 14, 3.5 / 14, 1], atol=0.2)


@pytest.mark.parametrize(
    "extractor",
    [
        fastcxr.HOG(8, size=(64, 48)),
        fastcxr.HOG(8, size=(64, 48), convention="skimage"),
        fastcxr.LBP(size=(64, 48), grid=(8, 6)),
    ],
    ids=str,
)
def test_locate_contributions_is_nonzero_only_near_a_change(extractor, rng):
    image = rng.random((64, 48), dtype=np.float32)
    changed = image.copy()
    changed[42:46, 10:14] = 0
    baseline = extractor.describe(image).astype(float)
    grid = compute_contribution_grid(extractor, changed, extractor.describe(changed) - baseline, baseline)
    y, x = np.unravel_index(grid.argmax(), grid.shape)
    assert (y * 8 // grid.shape[0], x * 6 // grid.shape[1]) == (5, 1)


@pytest.mark.parametrize("encoding", ["histogram", "pyramid", "vlad"])
def test_locate_contributions_of_visual_words_sums_to_the_score(table, encoding, rng):
    extractor = fastcxr.BagOfFeatures(4, encoding=encoding, size=(64, 48), block_widths=(16, 32)).fit(table.path[:2])
    image = fastcxr.kernels.resize(table.path[1], (64, 48))
    weights, baseline = rng.normal(size=(2, extractor.n_features))
    grid = compute_contribution_grid(extractor, image, weights, baseline)
    assert grid.shape == (8, 6)
    assert grid.sum() == pytest.approx(weights @ (extractor.describe(image) - baseline), abs=1e-4)


def test_is_locatable_rejects_subclass_with_other_columns():
    class Summary(fastcxr.LBP):
        def feature_names(self):
            return ["mean"]

    assert list(map(is_locatable, [fastcxr.LBP(), Summary(), fastcxr.Radiomics()])) == [True, False, False]


def test_compute_attribution_falls_back_to_occlusion(table):
    model = fit_recipe(table, size=64, reducer="none", classifier="medium-knn")
    attribution = fastcxr.compute_attribution(model, table.path[1])
    _, values, _, _ = fastcxr.occlusion_map(model, table.path[1])
    assert attribution.method is AttributionMethod.OCCLUSION
    assert_array_equal(attribution.map, values)


def test_occlusion_map_of_aligned_features_returns_contributions(table, aligned_model):
    expected = fastcxr.compute_attribution(aligned_model, table.path[1])
    assert_array_equal(fastcxr.occlusion_map(aligned_model, table.path[1]).map, expected.map)


def test_compute_attribution_rejects_aligned_features_without_weights_or_baseline(table, aligned_model):
    released_model = copy.deepcopy(aligned_model)
    released_model[-1].feature_mean_ = None
    for model in (released_model, fit_recipe(table, "aligned", classifier="medium-knn")):
        with pytest.raises(fastcxr.NoAttributionError):
            fastcxr.compute_attribution(model, table.path[1])


def test_compute_attribution_rejects_withheld_image(aligned_model, rng):
    noise = rng.random((SIZE, SIZE))
    with pytest.raises(fastcxr.NoAttributionError, match="answer_unsure"):
        fastcxr.compute_attribution(aligned_model, noise)
    assert np.isfinite(fastcxr.compute_attribution(aligned_model, noise, answer_unsure=True).map).all()


def test_train_and_update_store_the_feature_mean(tmp_path):
    first, second = (fastcxr.write_phantom_study(tmp_path / str(seed), 8, 64, seed) for seed in (0, 1))
    model = fastcxr.train(first, fastcxr.make_recipe("hog-dcv", size=64), updatable=True, baselines=False)
    fastcxr.save_model(model, tmp_path / "model")
    first_features, second_features = (model[0].transform(fastcxr.load_dataset(path).paths) for path in (first, second))
    assert_allclose(fastcxr.load_model(tmp_path / "model")[-1].feature_mean_, first_features.mean(axis=0), atol=1e-5)
    expected = np.r_[first_features, second_features].mean(axis=0)
    assert_allclose(fastcxr.update(model, second)[-1].feature_mean_, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("mass , pleural thickening", ["Mass", "Pleural_Thickening"]),
        (["MASS", "Mass,+"], ["Mass", "+"]),
        ("nodule, calcified", ["Nodule, calcified"]),
        ("ALL", ["Mass", "Pleural_Thickening", "Nodule, calcified", "+", "-"]),
        ((), []),
    ],
)
def test_resolve_labels_ignores_case_and_spaces(selection, expected):
    assert resolve_labels(selection, ["Mass", "Pleural_Thickening", "Nodule, calcified", "+", "-"]) == expected


@pytest.mark.parametrize("selection", ["mass,hernia", [""], ",", "?", [1]])
def test_resolve_labels_rejects_unknown_names(selection):
    with pytest.raises(fastcxr.ParameterError):
        resolve_labels(selection, ["Mass", "+"])
