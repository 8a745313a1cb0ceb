"""Every prediction interface withholds the images that the view check rejects, if the model expects frontal views."""

import copy

import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from PIL import Image

import fastcxr
from fastcxr.features.batch_extractor import find_withheld
from fastcxr.features.view_policy import is_frontal_training_set
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.image.view_check import ViewCheck, ViewStatus
from fastcxr.store import writer

# The CT file contains a frontal phantom, so only the view check can withhold it: its lung confidence is high.
EXPECTED_WITHHELD = [True, True] + [False] * 6


def make_hog_recipe():
    return fastcxr.make_recipe("hog-dcv", size=64)


def draw_training_images():
    return [fastcxr.draw_phantom(patient, 0, patient % 2, 64) for patient in range(12)]


@pytest.fixture(scope="module")
def training_manifest(tmp_path_factory):
    return fastcxr.write_phantom_study(tmp_path_factory.mktemp("training"), patients=12, size=96)


@pytest.fixture(scope="module")
def model(training_manifest):
    return fastcxr.train(training_manifest, make_hog_recipe(), positive="opacity", baselines=False)


@pytest.fixture
def manifest(tmp_path):
    images = [fastcxr.draw_phantom(500 + patient, 0, patient % 2, 96) for patient in range(8)]
    names = ["ct.dcm", *(f"{index}.png" for index in range(1, 8))]
    save_dicom(make_radiograph(images[0], 8, Modality="CT"), tmp_path / names[0])
    for name, image in zip(names[1:], [images[1][::-1], images[2][:, ::-1], *images[3:]], strict=True):
        Image.fromarray(image).save(tmp_path / name)
    table = pd.DataFrame({"path": names, "label": ["clear", "opacity"] * 4, "patient": [f"p{i}" for i in range(8)]})
    table.to_csv(tmp_path / "manifest.csv", index=False)
    return tmp_path / "manifest.csv"


def test_predict_withholds_rejected_views_with_reason(model, manifest):
    table = fastcxr.predict(model, manifest)
    assert table["prediction"].eq("unsure").tolist() == table["p_opacity"].isna().tolist() == EXPECTED_WITHHELD
    expected_reasons = [ViewCheck(status).reason for status in (ViewStatus.OTHER_MODALITY, ViewStatus.UPSIDE_DOWN)]
    assert table["unsure_reason"].tolist() == expected_reasons + [""] * 6
    assert fastcxr.predict(model, manifest, answer_unsure=True)["p_opacity"].notna().all()


def test_predict_withholds_rejected_views_for_aligned_recipe(training_manifest, manifest):
    model = fastcxr.train(training_manifest, "aligned", positive="opacity", baselines=False)
    assert fastcxr.predict(model, manifest)["p_opacity"].isna().tolist() == EXPECTED_WITHHELD


def test_predict_proba_withholds_rejected_views_after_saving(model, manifest, tmp_path):
    fastcxr.save_model(model, tmp_path / "model")
    loaded, paths = fastcxr.load_model(tmp_path / "model"), fastcxr.load_dataset(manifest).paths
    assert loaded.requires_frontal_ is True
    assert np.isnan(loaded.predict_proba(paths)[:, 0]).tolist() == EXPECTED_WITHHELD
    stack = np.stack([fastcxr.draw_phantom(size=96), fastcxr.draw_phantom(size=96)[::-1]])
    assert (loaded.predict(stack) == "unsure").tolist() == [False, True]


def test_predict_withholds_rejected_views_of_gpu_stack(model, cupy):
    stack = np.stack([fastcxr.draw_phantom(size=96), fastcxr.draw_phantom(size=96)[::-1]])
    assert (model.predict(cupy.asarray(stack)) == "unsure").tolist() == [False, True]


@pytest.mark.parametrize(("feature", "expected"), [(fastcxr.HOG(), False), (fastcxr.HOG(align="lungs"), True)])
def test_find_withheld_applies_lung_confidence_only_to_aligned_features(feature, expected):
    record = ImageRecord(lung_confidence=0.2, view_check=ViewCheck(ViewStatus.FRONTAL, 0.9))
    assert find_withheld([record], [feature], answer_unsure=False, requires_frontal=True).tolist() == [expected]


def test_predict_uses_unsure_count_of_released_model(model, manifest):
    released_model = copy.copy(model)
    del released_model.requires_frontal_
    assert fastcxr.predict(released_model, manifest)["p_opacity"].isna().tolist() == EXPECTED_WITHHELD


def test_score_and_attribution_withhold_rejected_views(model, manifest):
    assert fastcxr.score(model, manifest, baselines=False).withheld["images"] == 2
    with pytest.raises(fastcxr.NoAttributionError):
        fastcxr.compute_attribution(model, manifest.with_name("ct.dcm"))


def test_predict_withholds_rejected_views_from_store(model, manifest, tmp_path):
    fastcxr.extract(manifest, tmp_path / "store", features=model[0])
    rows = fastcxr.open_features(tmp_path / "store").rows
    assert rows["view_check"].tolist()[:3] == ["other_modality", "upside_down", "frontal"]
    assert rows["mirrored"].tolist()[:4] == ["", "", "yes", "no"]
    manifest.with_name("ct.dcm").unlink()
    assert fastcxr.predict(model, tmp_path / "store")["p_opacity"].isna().tolist() == EXPECTED_WITHHELD


def test_predict_checks_images_of_store_without_view_checks(model, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "OUTCOME_FIELDS", writer.OUTCOME_FIELDS[:-1])
    fastcxr.extract(manifest, tmp_path / "store", features=model[0])
    assert fastcxr.open_features(tmp_path / "store").rows["view_check"].eq("").all()
    manifest.with_name("1.png").unlink()  # its low lung confidence withholds it
    assert fastcxr.predict(model, tmp_path / "store")["p_opacity"].isna().tolist() == EXPECTED_WITHHELD


@pytest.mark.parametrize("is_frontal", [True, False])
def test_fit_withholds_rejected_views_only_after_frontal_training(is_frontal):
    images = [image if is_frontal else image.T for image in draw_training_images()]
    model = make_hog_recipe().fit(iter(images), ["clear", "opacity"] * 6)
    assert model.requires_frontal_ is is_frontal
    assert (model.predict([fastcxr.draw_phantom(size=64).T])[0] == "unsure") == is_frontal


def test_train_on_other_views_withholds_nothing(tmp_path):
    for index, image in enumerate(draw_training_images()):
        (directory := tmp_path / ("clear", "opacity")[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(image.T).save(directory / f"{index}.png")
    model = fastcxr.train(tmp_path, make_hog_recipe(), positive="opacity", baselines=False)
    assert fastcxr.predict(model, tmp_path)["p_opacity"].notna().all()


@pytest.mark.parametrize(
    ("rejected_count", "class_size", "expected"),
    [(0, 50, True), (20, 50, True), (30, 90, False), (10, 10, False), (2, 2, True)],
)
def test_is_frontal_training_set_considers_fraction_and_classes(rejected_count, class_size, expected):
    statuses = [ViewStatus.OTHER_VIEW] * rejected_count + [ViewStatus.FRONTAL] * (100 - rejected_count)
    records = [ImageRecord(lung_confidence=0.9, view_check=ViewCheck(status)) for status in statuses]
    in_class = np.arange(100) < class_size
    assert is_frontal_training_set(records, [in_class, ~in_class]) is expected


def test_lungs_table_has_view_columns(run, manifest, tmp_path_factory):
    run("lungs", manifest, "-o", output_directory := tmp_path_factory.mktemp("lungs"))
    table = pd.read_csv(output_directory / "lungs.csv", keep_default_na=False)
    assert table["lung_sure"].eq("no").tolist() == EXPECTED_WITHHELD
    assert table.loc[2, ["view_check", "mirrored", "cut_off"]].tolist() == ["frontal", "yes", "no"]
