import hashlib
import os
import re
import shutil
import subprocess

import cv2
import numpy as np
import pandas as pd
import pytest

import fastcxr
from fastcxr.recipes.components import CLASSIFIERS, REDUCERS
from fastcxr.report.methods import MethodsBuilder

MARKUP_LABEL = '<img src=x onerror="document.title=1">$\\frac$ 肺'


@pytest.fixture(scope="module")
def markup_manifest(confounded, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hostile")
    rows = pd.read_csv(confounded).replace({"ill": MARKUP_LABEL, "south": "<script>document.title=1</script>"})
    for name in rows.path:
        shutil.copy(confounded.parent / name, directory / f"<b>'&{name}")
    shutil.copy(confounded.parent / "0.png", directory / "<b>'&again.png")
    rows.loc[len(rows)] = rows.loc[0].replace("0.png", "again.png")
    rows.assign(path="<b>'&" + rows.path).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


COMMANDS = {
    "evaluate": (
        ["--recipe", "hog-dcv", "--folds", 3, "--positive", MARKUP_LABEL],
        ["Curves", "Confusion matrix", "The reduced space", "Largest errors", "Attribution maps"],
    ),
    "compare": (
        ["--recipe", "hog-dcv", "--folds", 3, "--vary", "cell_size=16,32", "--set", "size=128"],
        ["Pairs", "Curves", "Attribution maps"],
    ),
    "audit": ([], ["What predicts the label", "Images by label and source", "Examples of duplicates"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.compatibility
def test_write_report_is_self_contained_and_escapes_text(run, markup_manifest, tmp_path, command):
    options, sections = COMMANDS[command]
    run(command, markup_manifest, *options, "--report", tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert html.index('class="verdict serious"') < html.index("<h2>")
    assert all(f"<h2>{section}" in html for section in [*sections, "To repeat this run"])
    assert f"fastcxr {command} " in html
    assert all(uri.startswith("data:image/") for uri in re.findall(r'(?:src|href)="([^"]*)"', html))
    assert not re.search("<b>|<script|<img src=x", html)
    assert 'class="patient"' in html

    run(command, markup_manifest, *options, "--report", tmp_path / "no_images.html", "--no-images")
    assert "image/jpeg" not in (tmp_path / "no_images.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_write_report_renders_in_chromium(run, markup_manifest, tmp_path):
    run("evaluate", markup_manifest, "--recipe", "hog-dcv", "--folds", 3, "--report", tmp_path / "page.html")
    quiet_options = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    root_options = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    browser = [
        "chromium",
        "--headless",
        *quiet_options,
        *root_options,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=1100,4500",
    ]
    page = (tmp_path / "page.html").as_uri()
    dom = subprocess.run([*browser, "--dump-dom", page], capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>Evaluation</title>" in dom
    assert "&lt;img src=x" in dom
    subprocess.run(
        [*browser, f"--screenshot={tmp_path / 'page.png'}", page], capture_output=True, timeout=120, check=True
    )
    pixels = cv2.imread(str(tmp_path / "page.png"))[..., ::-1]
    assert (pixels[:200] == [0xC1, 0x27, 0x2D]).all(axis=2).any()  # the verdict's red border is at the top
    assert (np.abs(pixels - np.array([0x00, 0x72, 0xB2])).sum(axis=2) < 30).sum() > 200  # the curves were drawn


@pytest.mark.slow
@pytest.mark.parametrize("function_name", ["occlusion_map", "compute_attribution"])
def test_attribution_locates_the_marker(run, confounded, tmp_path, function_name):
    model = fastcxr.train(fastcxr.load_dataset(confounded, where="patient > 5"), "hog-dcv")
    attribution = getattr(fastcxr, function_name)(model, confounded.parent / "5.png")
    y, x = np.unravel_index(attribution.map.argmax(), attribution.map.shape)
    assert (attribution.label, y < 70, x < 110) == ("ill", True, True)
    assert attribution.border_fraction > 0.5

    fastcxr.save_model(model, tmp_path / "model")
    run(
        "predict",
        tmp_path / "model",
        confounded,
        "--where",
        "patient < 3",
        "-o",
        tmp_path / "p.csv",
        "--explain",
        tmp_path / "maps",
    )
    assert [cv2.imread(path).shape for path in pd.read_csv(tmp_path / "p.csv").evidence] == [(400, 400, 3)] * 3


def test_plot_hog_aligns_glyphs_with_edges():
    y, x = np.mgrid[:64, :96]
    strokes = fastcxr.plot_hog(x + 2.0 * y).axes[1].collections[0].get_segments()
    (x0, y0), (x1, y1) = strokes[-1]
    assert len(strokes) == 4 * 6 * 9
    assert abs((x1 - x0) + 2 * (y1 - y0)) < 0.2 * np.sqrt(5) * np.hypot(x1 - x0, y1 - y0)


def parse_html_table(html, title):
    body = html.split(f"<h2>{title}</h2>")[1].split("</table>")[0]
    rows = [re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", row) for row in body.split("</tr>")[:-1]]
    return {row[0]: row[1:] for row in rows}


@pytest.mark.slow
def test_write_report_counts_excluded_and_remaining_rows(run, study, tmp_path):
    rows = pd.read_csv(study.with_name("findings.csv")).assign(path=lambda rows: str(study.parent) + "/" + rows.path)
    train, test = rows[rows.split == "train"], rows[rows.split == "test"].reset_index(drop=True)
    (tmp_path / "corrupt.png").write_text("no image")
    test.loc[:1, "path"], test.loc[2, "path"], test.loc[3, "label"] = ["a.png", "b.png"], "corrupt.png", "pending"
    train.to_csv(tmp_path / "train.csv", index=False)
    test.to_csv(tmp_path / "test.csv", index=False)
    options = ["--positive", "opacity", "--map-label", "pending=", "--skip-missing", "--skip-unreadable"]
    options += ["--where", "age > 25", "--set", "cell_size=32", "--set", "C=0.5", "--report", tmp_path / "r.html"]
    output = run(
        "evaluate", tmp_path / "train.csv", "--recipe", "hog-dcv", "--test", tmp_path / "test.csv", *options, status=1
    ).stdout
    assert re.search(rf"\b{len(test) - 4} of (the )?{len(test)}\b", " ".join(output.split()))
    assert len(output.splitlines()) <= 24

    html, train, test = (tmp_path / "r.html").read_text("utf-8"), train[train.age > 25], test[4:]
    flow, cohort = parse_html_table(html, "Included and excluded rows"), parse_html_table(html, "Cohort")
    test_counts = [row[2] for row in flow.values()]
    assert [row[2] for reason, row in flow.items() if "--map-label" in reason] == ["−1"]
    assert test_counts.count("−2") == 1  # missing files
    assert test_counts.count("−1") == 2  # the mapped label and the corrupt image
    counts = np.array([[int(value.replace("−", "-")) for value in values] for values in list(flow.values())[1:]])
    assert counts[:-1].sum(axis=0).tolist() == counts[-1].tolist() == [len(train) + len(test), len(train), len(test)]
    assert cohort["Patients"] == [str(split.patient.nunique()) for split in (train, test)]
    assert cohort["Sex: F"] == [
        f"{(split.sex == 'F').sum()} ({(split.sex == 'F').mean():.1%})" for split in (train, test)
    ]
    for expected_text in ("cells of 32 pixels", "C = 0.5", "Dalal N", f" {len(train)} ", "lowest confidence first"):
        assert expected_text in html
    assert all(hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() in html for name in ("train.csv", "test.csv"))


def test_methods_builder_describes_every_named_step():
    steps = [step for steps in (*REDUCERS.values(), *CLASSIFIERS.values()) for _, step in steps]
    for step in [
        *steps,
        fastcxr.HOG(),
        fastcxr.LBP(),
        fastcxr.Radiomics(),
        fastcxr.BagOfFeatures(),
        fastcxr.CNNFeatures(),
    ]:
        methods = MethodsBuilder()
        assert not methods._format_step(step).startswith(type(step).__name__)
        assert len(methods.build_section().references) == len(methods.cited_keys)
