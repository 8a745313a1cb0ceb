"""Results, models, stores and lungs have short representations, in which labels stay text, and plots."""

import pandas as pd
import pytest

import fastcxr
from fastcxr._utils.summary import Summary
from fastcxr._utils.text_table import Table

LABEL = "<b>$a^$\x1b[2J"
RECIPE = fastcxr.make_recipe(features="lbp", classifier="ridge", size=64)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    manifest = fastcxr.write_phantom_study(tmp_path_factory.mktemp("notebook"), patients=24, size=64)
    table = pd.read_csv(manifest)
    table.assign(label=table.label.replace("opacity", LABEL)).to_csv(manifest, index=False)
    dataset, options = fastcxr.load_dataset(manifest), {"folds": 2, "baselines": False}
    extraction = fastcxr.extract(dataset, manifest.parent.with_name("lbp.zarr"), "lbp", n_jobs=1, size=64)
    model = fastcxr.train(dataset, RECIPE, baselines=False)
    return {
        "dataset": dataset,
        "extraction": extraction,
        "store": extraction.store,
        "model": model,
        "record": model.training_,
        "evaluation": fastcxr.evaluate(dataset, RECIPE, positive=LABEL, **options),
        "regression": fastcxr.evaluate(manifest.with_name("findings.csv"), RECIPE, score_column="severity", **options),
        "comparison": fastcxr.compare(dataset, {LABEL: RECIPE}, vary={"penalty": [1, 10]}, **options),
        "audit": fastcxr.audit(dataset, labels=False),
        "attribution": fastcxr.compute_attribution(model, dataset.paths[0], LABEL),
        "lungs": fastcxr.find_lungs(fastcxr.draw_phantom(size=128)),
    }


def test_representations_are_short_and_escaped(objects):
    for name, value in objects.items():
        text, html = repr(value), value._repr_html_()
        assert len(text) < 1500, name
        assert len(html) < 4000, name
        assert "\x1b" not in text + html, name
        assert "<b>" not in html, name
    assert "&lt;b&gt;" in objects["model"]._repr_mimebundle_()["text/html"]
    assert f"{objects['evaluation'].metrics['auc']['value']:.3f}" in repr(objects["evaluation"])


@pytest.mark.slow
def test_plot_renders_without_pyplot(objects):
    for name in ("store", "model", "evaluation", "regression", "comparison", "audit", "attribution", "lungs"):
        assert objects[name].plot()._repr_png_().startswith(b"\x89PNG"), name


def test_model_slice_keeps_the_pipeline_representation(objects):
    assert repr(objects["model"][:1]).startswith("ImagePipeline(")
    with pytest.raises(fastcxr.InputError):
        objects["model"][:1].plot()


def test_lungs_plot_rejects_another_image_shape(objects):
    with pytest.raises(fastcxr.InputError):
        objects["lungs"].plot(fastcxr.draw_phantom(size=64))


def test_summary_truncates_long_fields_and_tables():
    summary = Summary("Title", {"Field": "x" * 10**5}, Table("", ["a", "b"], [["y" * 1000, 1]] * 1000))
    assert len(summary.format_text()) < 3000
    assert "980 more" in summary.format_html()
