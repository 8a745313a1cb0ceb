"""Custom `Feature` subclasses, defined in a script or registered by another package."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from repository_paths import REPOSITORY_ROOT
from sklearn.base import clone

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.features.base import FEATURE_TYPES

EXAMPLE = REPOSITORY_ROOT / "examples" / "downstream"


@pytest.mark.slow
def test_cli_commands_load_feature_from_entry_point(study, tmp_path):
    entry_points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"][
        "fastcxr.features"
    ]
    (info := tmp_path / "downstream-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: downstream\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[fastcxr.features]\nsymmetry = {entry_points['symmetry']}\n")
    python_path = os.pathsep.join(map(str, [tmp_path, EXAMPLE, *sys.path]))

    commands = [
        ["extract", str(study), "--features", "hog,symmetry", "--set", "bands=5", "--set", "size=64", "-o", "store"],
        ["evaluate", str(study), "--features", "symmetry", "--folds", "3", "--no-baselines"],
        ["train", "store", "--features", "symmetry", "-o", "model"],
    ]
    program = f"from fastcxr.cli import main\nfor arguments in {commands}: main(arguments, standalone_mode=False)"

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": python_path}
        process = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.decode()

    assert "AUC" in run_python("-c", program)
    assert fastcxr.open_features(tmp_path / "store").feature_names[-1] == "band4_asymmetry"
    run_python("-m", "fastcxr", "predict", "model", study, "-o", "p.csv")  # a new process must find the entry point
    assert (pd.read_csv(tmp_path / "p.csv").prediction == pd.read_csv(study).label).mean() > 0.7
    with pytest.raises(InputError, match=r"'symmetry'.*downstream"):
        fastcxr.load_model(tmp_path / "model")
    assert "downstream.symmetry" not in sys.modules


class Difference(fastcxr.Feature):
    """The distance from each class's mean image."""

    name = "test-difference"
    learned = ("means_",)
    size = 32

    power: int = 2

    def learn(self, images, y):
        self.means_ = np.array([np.mean([images[i] for i in np.flatnonzero(y == c)], axis=0) for c in np.unique(y)])

    def feature_names(self):
        return ["to_first", "to_second"]

    def describe(self, image):
        return (np.abs(self.means_ - image) ** self.power).mean(axis=(1, 2))


@pytest.mark.slow
def test_learned_attributes_are_fitted_per_fold_and_saved(study, tmp_path):
    assert clone(Difference(3)).get_params() == {
        "align": None,
        "read_options": None,
        "n_jobs": None,
        "size": 32,
        "power": 3,
    }
    dataset, recipe = fastcxr.load_dataset(study), fastcxr.make_recipe(features="test-difference", power=1)
    result = fastcxr.evaluate(dataset, recipe, folds=3, baselines=False)
    train, test = (dataset.take(np.flatnonzero((result.folds == 1) == is_test)) for is_test in (False, True))
    fastcxr.save_model(fastcxr.train(train, recipe), tmp_path / "model")
    model = fastcxr.load_model(tmp_path / "model")
    assert_allclose(model.predict_proba(test.paths), result.probabilities[result.folds == 1], atol=1e-6)
    assert_array_equal(fastcxr.extract(test, tmp_path / "s", model[0]).store.features, model[0].transform(test.paths))


class LabelMemorizer(fastcxr.Feature):
    """Returns the memorised label of the training image with the nearest pixel sum."""

    name = "test-memory"
    learned = ("sums_", "classes_")
    size = 16

    def learn(self, images, y):
        self.sums_, self.classes_ = np.array([image.sum() for image in images]), np.unique(y, return_inverse=True)[1]

    def feature_names(self):
        return ["label"]

    def describe(self, image):
        return [self.classes_[np.abs(self.sums_ - image.sum()).argmin()]]


@pytest.mark.slow
def test_supervised_features_do_not_leak_labels_into_inner_folds(study):
    rows = fastcxr.load_dataset(study).rows.assign(path=fastcxr.load_dataset(study).paths)
    rows = rows.assign(label=np.random.default_rng(0).permutation(rows.label), patient=range(len(rows)))
    trained = fastcxr.train(rows, fastcxr.make_recipe(features="test-memory"))
    fitted = fastcxr.make_recipe(features="test-memory").fit(rows.path.tolist(), rows.label)
    for model in (trained, fitted):
        assert model[-1].inner_auc_ < 0.7
        assert not model[-1].has_signal_


def test_load_model_and_train_reject_other_feature_version(study, tmp_path, monkeypatch):
    fastcxr.save_model(fastcxr.LBP(), tmp_path / "model")
    fastcxr.extract(study, tmp_path / "store", "lbp", size=32)
    monkeypatch.setattr(fastcxr.LBP, "version", 2)
    with pytest.raises(InputError, match=r"(?=.*LBP).*version 1\b"):
        fastcxr.load_model(tmp_path / "model")
    with pytest.raises(InputError, match=r"lbp\.version"):
        fastcxr.train(tmp_path / "store", fastcxr.make_recipe(features="lbp"))


def test_local_feature_class_is_extracted_and_validated(study, tmp_path):
    class Mean(fastcxr.Feature):
        count: int = 1

        def feature_names(self):
            return ["mean"]

        def describe(self, image):
            return [image.mean() or np.nan] * self.count

    paths = fastcxr.load_dataset(study).paths
    assert_array_equal(fastcxr.extract(study, tmp_path / "store", Mean()).store.features, Mean().transform(paths))
    with pytest.raises(InputError, match=r"Mean.*\(2,\).*\b1\b"):
        Mean(2).transform(paths)
    with pytest.raises(fastcxr.ImageError, match=r"image 0, image 2: .*Mean.*NaN"):
        Mean().transform([np.zeros((50, 50)), paths[0], np.zeros((50, 50))])
    with pytest.raises(InputError, match=r"\bMean\b"):
        fastcxr.save_model(Mean(), tmp_path / "model")
    with pytest.raises(InputError, match=r"'hog'.*fastcxr\.features\.hog"):
        type("DuplicateName", (fastcxr.Feature,), {"name": "hog"})


@pytest.mark.slow
def test_extract_does_not_import_sklearn_or_pandas(study, tmp_path):
    program = (
        "import sys, fastcxr; fastcxr.extract(sys.argv[1], sys.argv[2], 'hog,lbp', size=32); "
        "fastcxr.HOG().transform(fastcxr.load_dataset(sys.argv[1]).paths); "
        "assert not {'sklearn', 'pandas', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, study, tmp_path / "store"], check=True)


class MutatingFeature(fastcxr.Feature):
    size = 32

    def feature_names(self):
        return ["mean"]

    def describe(self, image):
        image -= 0.5
        return [image.mean()]


class MutatingLearnedFeature(Difference):
    def learn(self, images, y):
        images[0][:] = 0


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0, 2**29])
def test_feature_receives_read_only_images(study, rng, monkeypatch, budget):
    monkeypatch.setattr("fastcxr.workflows.data.dataset_features._MEMORY_BUDGET", budget)
    images = rng.random((2, 32, 32), np.float32)
    with pytest.raises(ValueError, match="read-only"):
        MutatingFeature().transform(images)
    assert images.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        fastcxr.train(study, fastcxr.make_recipe("hog-dcv").set_params(features=MutatingLearnedFeature()))


def test_load_model_names_missing_class_defined_in_script(monkeypatch, tmp_path):
    monkeypatch.setattr(Difference, "__module__", "__main__")
    fastcxr.save_model(Difference().fit(np.eye(32)[None].repeat(2, axis=0), np.arange(2)), tmp_path / "model")
    monkeypatch.delitem(FEATURE_TYPES, Difference.name)
    with pytest.raises(InputError, match=r"script.*class Difference"):
        fastcxr.load_model(tmp_path / "model")
