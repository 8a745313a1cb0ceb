"""Which recipe runs if the user names none, and the errors that lead to `hog-dcv`."""

import json

import imagecodecs
import numpy as np
import pytest

import fastcxr
from fastcxr import DCV, HOG, LBP, ChestEmbedding, make_recipe
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.parameters import serialize_parameters
from fastcxr.recipes.recipe import Recipe, expand_parameter_grid

FAST_OPTIONS = ("--folds", 2, "--no-baselines")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return fastcxr.write_phantom_study(tmp_path_factory.mktemp("phantoms"), patients=10, size=160)


def write_noise_dataset(directory, side_length):
    rng, rows = np.random.default_rng(0), ["path,label,patient"]
    for index in range(12):
        pixels = rng.integers(0, 256, (side_length, side_length), dtype=np.uint8)
        (directory / f"{index}.png").write_bytes(imagecodecs.png_encode(pixels))
        rows.append(f"{index}.png,{'ab'[index % 2]},p{index}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory / "manifest.csv"


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({}, "chest"),
        ({"classifier": "svm"}, "chest"),
        ({"reducer": "pca"}, "chest"),
        ({"align": "lungs"}, "chest"),
        ({"features": "chest", "reducer": "pca"}, "chest"),
        ({"features": "hog"}, "hog-dcv"),
        ({"features": "lbp"}, "hog-dcv"),
        ({"features": "hog,chest"}, "hog-dcv"),
    ],
)
def test_make_recipe_selects_default_by_features(parameters, name):
    assert serialize_parameters(make_recipe(**parameters)) == serialize_parameters(make_recipe(name, **parameters))


@pytest.mark.parametrize(
    ("name", "features", "label"),
    [
        (None, "chest", "chest"),
        (None, [" Chest"], "chest"),
        (None, "chest,lbp", "hog-dcv with features chest,lbp"),
        ("hog-dcv", "chest", "hog-dcv with features chest"),
    ],
)
def test_format_label_names_only_replaced_features(name, features, label):
    assert Recipe(name).with_parameters(features=features).format_label() == label


def test_expand_parameter_grid_uses_one_default_for_all_features():
    candidates = expand_parameter_grid({"": Recipe()}, {"features": ["chest", "lbp"]}, lambda recipe: recipe)
    assert [recipe.get_name() for _, _, recipe in candidates] == ["hog-dcv"] * 2


def test_train_uses_the_same_default_in_python_and_cli(run, manifest, tmp_path):
    assert "Recipe: chest." in run("train", manifest, "--no-baselines", "-o", tmp_path / "model").stdout
    for model in (fastcxr.load_model(tmp_path / "model"), fastcxr.train(manifest, baselines=False)):
        assert isinstance(model[0], ChestEmbedding)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ((), "chest"),
        (("--features", "lbp", "--set", "size=64"), "hog-dcv with features lbp"),
        (("--tune", "features=lbp,hog", "--set", "size=64"), "hog-dcv"),
    ],
)
def test_evaluate_names_its_recipe(run, manifest, tmp_path, options, label):
    stdout = run("evaluate", manifest, *options, *FAST_OPTIONS, "--json", tmp_path / "a.json").stdout
    assert f"Recipe: {label}." in " ".join(stdout.split())
    assert json.loads((tmp_path / "a.json").read_text())["run"]["recipe"] == label


@pytest.mark.parametrize(("features", "feature_type"), [(None, HOG), ("chest", ChestEmbedding)])
def test_train_selects_default_by_store(manifest, tmp_path, features, feature_type):
    fastcxr.extract(manifest, tmp_path / "store", features, n_jobs=1)
    model = fastcxr.train(tmp_path / "store", baselines=False)
    assert isinstance(model[0], feature_type)
    assert isinstance(model[-1].estimator[0], DCV) == (feature_type is HOG)


def test_compare_names_the_default_recipe(run, manifest):
    result = fastcxr.compare(manifest, vary={"penalty": [1, 10]}, folds=2, baselines=False)
    assert list(result.results) == ["chest penalty=1", "chest penalty=10"]
    stdout = run("compare", manifest, "--vary", "features=lbp,hog", "--set", "size=64", *FAST_OPTIONS).stdout
    assert "hog-dcv features=lbp" in stdout


def test_build_leaves_explicit_features_unaligned():
    features = Recipe().with_parameters(features="lbp").build()[0]
    assert (type(features), features.align) == (LBP, None)


@pytest.mark.parametrize(
    ("arguments", "owner"),
    [
        (("evaluate", "--set", "cell_size=32"), "hog-dcv"),
        (("evaluate", "--set", "hog.cell_size=32"), "hog-dcv"),
        (("evaluate", "--set", "alpha=0.2"), "hog-dcv"),
        (("evaluate", "--set", "size=64"), "hog-dcv"),
        (("evaluate", "--tune", "C=1,10"), "hog-dcv"),
        (("evaluate", "--set", "n_words=50"), "bof"),
        (("evaluate", "--recipe", "hog-dcv", "--set", "penalty=3"), "chest"),
        (("compare", "--vary", "cell_size=16,32"), "hog-dcv"),
        (("train", "--updatable", "-o", "model"), "hog-dcv"),
    ],
)
def test_commands_name_the_recipe_of_a_rejected_parameter(run, manifest, monkeypatch, tmp_path, arguments, owner):
    monkeypatch.chdir(tmp_path)
    assert f"--recipe {owner}" in run(arguments[0], manifest, *arguments[1:], status=2).stderr


def test_make_recipe_names_no_recipe_for_an_unknown_parameter():
    with pytest.raises(ParameterError, match="recipe='hog-dcv'"):
        make_recipe(cell_size=8)
    with pytest.raises(ParameterError) as error:
        make_recipe(cell_sise=8)
    assert "hog-dcv" not in str(error.value)


@pytest.mark.parametrize("side_length", [28, 100])
@pytest.mark.parametrize("function", [fastcxr.train, fastcxr.evaluate])
def test_default_recipe_rejects_tiny_and_non_chest_images(tmp_path, function, side_length):
    manifest = write_noise_dataset(tmp_path, side_length)
    parameters = {"folds": 2} if function is fastcxr.evaluate else {}
    with pytest.raises(InputError, match="recipe='hog-dcv'"):
        function(manifest, baselines=False, **parameters)
    function(manifest, make_recipe("hog-dcv", cell_size=8, size=64), baselines=False, **parameters)
