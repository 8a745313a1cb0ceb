"""A saved estimator loads after its version is incremented, through its registered migrations."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr._utils.registration import SAVED_STATES
from fastcxr.exceptions import ModelFileError
from fastcxr.features.base import FEATURE_TYPES
from fastcxr.features.registry import get_feature_migrations
from fastcxr.models.builtin_estimators import import_builtin_estimators


@pytest.fixture
def saved_classifier(tmp_path, rng, monkeypatch):
    """Save a classifier, then increment its version by two. Return it, its path and the saved version."""
    classifier = fastcxr.KNN(1).fit(rng.random((10, 4)), np.arange(10) % 2)
    fastcxr.save_model(classifier, tmp_path / "knn.model")
    state = SAVED_STATES[fastcxr.KNN]
    monkeypatch.setitem(SAVED_STATES, fastcxr.KNN, replace(state, version=state.version + 2))
    return classifier, tmp_path / "knn.model", state.version


def set_knn_migrations(monkeypatch, migrations):
    monkeypatch.setitem(SAVED_STATES, fastcxr.KNN, replace(SAVED_STATES[fastcxr.KNN], migrations=migrations))


def test_load_model_applies_migrations_in_order(saved_classifier, monkeypatch):
    classifier, path, version = saved_classifier
    migrations = {
        version + 1: lambda parameters, fitted: fitted.update(samples_=fitted["samples_"] * 2),
        version: lambda parameters, fitted: fitted.update(samples_=fitted["samples_"] + 1),
    }
    set_knn_migrations(monkeypatch, migrations)
    assert_array_equal(fastcxr.load_model(path).samples_, (classifier.samples_ + 1) * 2)


def test_load_model_rejects_missing_migration(saved_classifier, monkeypatch):
    _, path, version = saved_classifier
    set_knn_migrations(monkeypatch, {version: lambda parameters, fitted: None})
    with pytest.raises(ModelFileError):
        fastcxr.load_model(path)


def test_saved_states_have_migration_for_every_version():
    import_builtin_estimators()
    for estimator_type, state in SAVED_STATES.items():
        assert set(state.migrations) == set(range(1, state.version)), estimator_type


def define_row_means(class_attributes):
    """Define a third-party feature, replacing its previous definition as a package upgrade does."""
    (parameter_name,) = class_attributes["__annotations__"]

    class RowMeans(fastcxr.Feature):
        name = "row-means"
        vars().update(class_attributes)

        def feature_names(self):
            return [f"mean{index}" for index in range(getattr(self, parameter_name))]

        def describe(self, image):
            return image.reshape(getattr(self, parameter_name), -1).mean(axis=1)

    return RowMeans


def rename_bands(parameters, fitted):
    parameters["band_count"] = parameters.pop("bands")


@pytest.fixture
def version_1_files(study, tmp_path):
    """Write a model and an incomplete store with version 1 of a feature. Yield the expected features."""
    feature = define_row_means({"__annotations__": {"bands": int}, "bands": 8})(4, size=32)
    fastcxr.save_model(feature, tmp_path / "model")
    fastcxr.extract(study, tmp_path / "store", feature, shard=(0, 2), n_jobs=1)
    yield feature.transform(fastcxr.load_dataset(study).paths)
    del FEATURE_TYPES["row-means"]


VERSION_2 = {"__annotations__": {"band_count": int}, "band_count": 8, "version": 2}


def test_feature_migrations_upgrade_models_and_stores(version_1_files, study, tmp_path):
    define_row_means(VERSION_2 | {"migrations": {1: rename_bands}})
    model = fastcxr.load_model(tmp_path / "model")
    assert_array_equal(model.transform(fastcxr.load_dataset(study).paths), version_1_files)
    store = fastcxr.extract(study, tmp_path / "store", "row-means", size=32, n_jobs=1).store
    assert_array_equal(store.features[:], version_1_files)
    assert fastcxr.train(tmp_path / "store", fastcxr.make_recipe(features="row-means"))[0].band_count == 4


def test_load_model_and_extract_reject_feature_without_migration(version_1_files, study, tmp_path):
    define_row_means(VERSION_2)
    with pytest.raises(ModelFileError):
        fastcxr.load_model(tmp_path / "model")
    with pytest.raises(fastcxr.StoreError):
        fastcxr.extract(study, tmp_path / "store", "row-means", size=32, band_count=4, n_jobs=1)


def test_get_feature_migrations_does_not_apply_another_class_migrations(monkeypatch):
    monkeypatch.setattr(fastcxr.LBP, "migrations", {1: rename_bands})
    assert get_feature_migrations(type("Inheriting", (fastcxr.LBP,), {})) == {1: rename_bands}
    assert get_feature_migrations(type("Versioned", (fastcxr.LBP,), {"version": 2})) == {}
    assert get_feature_migrations(type("Clinical", (fastcxr.Feature,), {})) == {}
