"""The checks of `audit` that need no labels, and their table, map and report."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

import fastcxr
from fastcxr._utils.severity import Severity
from fastcxr.io.image.view_check import ViewCheck, ViewStatus
from fastcxr.report import collection_map
from fastcxr.report.audit import build_audit_page
from fastcxr.workflows.audit import checks
from fastcxr.workflows.audit.embedding import compute_embedding, compute_map
from fastcxr.workflows.audit.outliers import find_outliers

CLEAN_COUNT = 30
DEFECTS = ["constant", "noise", "small", "upside_down", "duplicate", "truncated", "missing"]
ROWS = {name: CLEAN_COUNT + index for index, name in enumerate(DEFECTS)}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabelled")
    images = [fastcxr.draw_phantom(patient, size=128) for patient in range(CLEAN_COUNT + 2)]
    noise = np.random.default_rng(0).integers(256, size=(128, 128), dtype=np.uint8)
    images[CLEAN_COUNT:] = [0 * noise, noise, images[-1][::3, ::3], images[-2][::-1, ::-1], images[0], noise]
    names = [f"SECRET_{row:02}.png" for row in range(len(images) + 1)]
    for name, image in zip(names, images, strict=False):
        Image.fromarray(image).save(directory / name)
    (directory / names[-2]).write_bytes((directory / names[-2]).read_bytes()[:100])
    rows = np.arange(len(names))
    patients = ["" if row == 3 else f"SECRET_patient{row}" for row in rows]
    columns = {"path": names, "patient": patients, "source": np.where(rows % 2, "north", "south"), "age": 20 + rows}
    pd.DataFrame(columns | {"day": [f"{1980 + row}-07-01" for row in rows]}).to_csv(directory / "t.csv", index=False)
    return directory / "t.csv"


@pytest.fixture(scope="module")
def result(manifest):
    return fastcxr.audit(manifest, by=["source", "age", "patient", "day", "image_width"])


def index_by_check(result):
    return {check_result["check"]: check_result for check_result in result.findings}


def test_audit_finds_each_defect_without_labels(result):
    problems = result.table.problems.str.split("|")
    expected = {"upside_down": "view", "duplicate": "duplicates", "truncated": "unreadable", "missing": "unreadable"}
    for name, row in ROWS.items():
        assert expected.get(name, "outliers") in problems[row], name
    assert set(result.table.problems[:CLEAN_COUNT]) == {""}
    assert index_by_check(result)["unreadable"]["reasons"] == ["corrupt or unsupported", "no file"]
    assert result.table.index[result.table.duplicate_set == 1].tolist() == [0, ROWS["duplicate"]]
    assert result.table.index[result.table.map_x.isna()].tolist() == [ROWS["truncated"], ROWS["missing"]]
    assert "border" not in index_by_check(result)


def test_audit_keeps_verdict_about_bias_with_labels(manifest, result):
    rows = pd.read_csv(manifest).assign(patient=range(len(result.table)), label=lambda table: table.source)
    rows.loc[1, "label"] = "excluded"
    dataset = fastcxr.load_dataset(rows.drop(index=ROWS["duplicate"], columns="source"), root=manifest.parent)
    labelled = fastcxr.audit(dataset, map_labels={"excluded": ""})
    assert labelled.table.problems.tolist() == result.table.problems.drop(ROWS["duplicate"]).tolist()
    assert labelled.table.map_x.isna()[1]
    findings = [item if item["check"] == "outliers" else item | {"severity": Severity.OK} for item in labelled.findings]
    assert replace(labelled, findings=findings).verdict[0] == "ok"
    assert replace(labelled, findings=findings, study=None).verdict[0] == "warning"


@pytest.mark.parametrize("labels", [["", ""], ["clinic", "Clinic"]])
def test_audit_ignores_labels_without_two_classes(manifest, labels):
    table = pd.DataFrame({"path": [manifest.parent / f"SECRET_0{row}.png" for row in range(2)], "label": labels})
    result = fastcxr.audit(table)
    assert (result.study, result.verdict[0], index_by_check(result)["outliers"]["severity"]) == (None, "ok", "skipped")


@pytest.mark.parametrize("parameters", [{"by": "absent"}, {"positive": "a"}, {"labels": False, "findings": "all"}])
def test_audit_rejects_invalid_parameters(manifest, parameters):
    with pytest.raises(fastcxr.InputError):
        fastcxr.audit(manifest, **parameters)


@pytest.mark.slow
def test_audit_uses_store_without_its_images(manifest, result, tmp_path):
    directory = shutil.copytree(manifest.parent, tmp_path / "images")
    fastcxr.extract(directory / manifest.name, tmp_path / "store", features="hog", size=128, n_jobs=1)
    shutil.rmtree(directory)
    stored = fastcxr.audit(tmp_path / "store")
    assert stored.table.duplicate_set.equals(result.table.duplicate_set)
    assert "view" in stored.table.problems[ROWS["upside_down"]]
    assert "outliers" in stored.table.problems[ROWS["constant"]]
    assert "stored features" in build_audit_page(stored, True, False).blocks[-1].note


@pytest.mark.slow
def test_audit_command_writes_table_and_private_report(run, manifest, tmp_path):
    outputs = ["-o", tmp_path / "a.csv", "--json", tmp_path / "a.json", "--report", tmp_path / "a.html"]
    run("audit", manifest.parent, "--by", "path", *outputs, status=1)
    assert len(fastcxr.load_dataset(tmp_path / "a.csv", where="problems == ''")) == CLEAN_COUNT
    assert len(json.loads((tmp_path / "a.json").read_text())["data"]["failed"]) == 1
    page = (tmp_path / "a.html").read_text("utf-8")
    assert page.count("data:image/jpeg") >= 6
    assert "SECRET" not in re.sub(r'base64,[^"]*', "", page)


def test_build_audit_page_omits_pixels_and_identifiers_from_map(result):
    for show_identifiers in (False, True):
        blocks = build_audit_page(result, False, show_identifiers).blocks
        assert [type(block).__name__ for block in blocks if type(block).__name__ != "Table"] == ["Plot"]
        legends = [axes.get_legend() for axes in blocks[-1].figure.axes if axes.get_legend()]
        labels = " ".join(text.get_text() for legend in legends for text in legend.get_texts())
        assert "north (17)" in labels
        assert ("SECRET" in labels) == show_identifiers
    years = collection_map._read_colouring(result, "day", False).values
    assert years[:2] == pytest.approx([1980.5, 1981.5], abs=0.01)


def test_check_views_separates_rejected_mirrored_and_cut_off_images(result):
    views = [ViewCheck(ViewStatus.ROTATED), ViewCheck(ViewStatus.FRONTAL, 1, mirrored=True)]
    views += [ViewCheck(ViewStatus.FRONTAL, 1, cut_off=("left", "top")), None]
    records = [result.images.records[0]._replace(view_check=view) for view in views]
    assert [item["rows"] for item in checks.check_views(replace(result.images, records=records))] == [[0], [1], [2]]
    assert {item["severity"] for item in checks.check_views(replace(result.images, records=records[3:]))} == {"skipped"}


def test_find_outliers_flags_distant_rows_but_not_second_site(result):
    embedding = np.random.default_rng(0).standard_normal((300, 16), dtype=np.float32)
    embedding[200:290] += 20
    embedding[290:] *= 10
    embedding[270:280] = embedding[290]  # the duplicates of an outlier do not make it typical
    images = replace(
        result.images,
        dataset=result.images.dataset.take([0] * 300),
        records=[result.images.records[0]] * 300,
        duplicate_pairs=[(row, 290) for row in range(270, 280)],
        has_pixels=False,
    )
    assert sorted(find_outliers(images, embedding, 0, 1).reasons) == [*range(270, 280), *range(290, 300)]


def test_compute_embedding_preserves_standardised_distances_of_wide_features():
    rng = np.random.default_rng(0)
    features = (rng.standard_normal((40, 5)) @ rng.standard_normal((5, 3000)) * rng.uniform(1, 99, 3000)).astype("f4")
    embedding = compute_embedding(np.column_stack([features, np.full(40, 0.1, "f4"), np.zeros(40, "f4")]), 0)
    assert embedding.shape == (40, 512)
    np.testing.assert_allclose(pdist(embedding), pdist(features / features.std(axis=0)), rtol=0.15)


def test_compute_map_assigns_unsampled_rows_to_their_cluster(monkeypatch):
    monkeypatch.setattr("fastcxr.workflows.audit.embedding.MAX_MAP_ROWS", 30)
    clusters = np.arange(300) % 2
    embedding = (np.random.default_rng(0).standard_normal((300, 4)) + 20 * clusters[:, None]).astype(np.float32)
    coordinates, fitted_rows = compute_map(embedding, np.arange(300), 0, 1)
    centres = np.array([coordinates[clusters == cluster].mean(axis=0) for cluster in (0, 1)])
    assert len(fitted_rows) == 30
    assert (np.linalg.norm(coordinates[:, None] - centres, axis=2).argmin(axis=1) == clusters).all()
    assert not compute_map(0 * embedding, np.arange(300), 0, 1).coordinates.any()
