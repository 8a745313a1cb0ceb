"""Multilabel and regression tasks: label encoding, metrics, and end-to-end commands."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline

import fastcxr
from fastcxr.io.image.types import ImageRecord
from fastcxr.metrics.bootstrap import BinaryPredictions, Bootstrap
from fastcxr.models.regression import compute_regression_metrics
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.base import ScoredRows
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.encoders.multilabel import MultilabelEncoder
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.tasks.multilabel import MultilabelTask
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.data.dataset_features import DatasetFeatures
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset
from fastcxr.workflows.evaluation.held_out import cross_validate
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.evaluation.splits import build_fold_split

EMPTY_FEATURES = make_pipeline(fastcxr.Features([]))
FAST_OPTIONS = ["--recipe", "aligned", "--folds", 3]
CHEXPERT = {
    "No Finding": "1,,,,",
    "Edema": ",1.0,-1.0,0.0,",
    "Pleural Effusion": "0.0,,1.0,1.0,-1.0",
    "Sex": "F,M,F,F,M",
}


def encode_columns(columns, findings=None, score=None, map_labels=None):
    table = pd.DataFrame({name: values.split(",") for name, values in columns.items()})
    dataset = fastcxr.load_dataset(table.assign(path=table.get("path", table.index.astype(str)) + ".png"), tags=False)
    encoder, y_true = create_task(None, map_labels, None, findings, score).encoder.encode(dataset)
    return encoder.names, y_true.tolist()


@pytest.fixture(scope="module")
def table(study):
    return study.with_name("findings.csv")


@pytest.fixture(scope="module")
def store(table, tmp_path_factory):
    return fastcxr.extract(table, tmp_path_factory.mktemp("findings") / "store", recipe="aligned", n_jobs=1).store.path


def test_encode_reads_findings_from_label_column():
    values = {"Finding Labels": "No Finding,Mass|Edema,edema,Edema"}
    assert encode_columns(values, "all") == (("Edema", "Mass"), [[0, 0], [1, 1], [1, 0], [1, 0]])
    assert encode_columns(values, " mass") == (("Mass",), [[0], [1], [0], [0]])
    assert encode_columns(values, "all", map_labels={"Mass": "Edema"})[0] == ("Edema",)


def test_encode_reads_findings_from_binary_columns():
    assert encode_columns(CHEXPERT, "all") == (
        ("Edema", "Pleural Effusion"),
        [[0, 0], [1, 0], [-1, 1], [0, 1], [0, -1]],
    )
    assert encode_columns(CHEXPERT, "edema", map_labels={"-1": "1"})[1] == [[0], [1], [1], [0], [0]]
    assert encode_columns(CHEXPERT, "edema", map_labels={"": None})[1] == [[-1], [1], [-1], [0], [-1]]
    assert encode_columns(CHEXPERT, "Effusion", map_labels={"Pleural Effusion": "Effusion"})[1] == [
        [0],
        [0],
        [1],
        [1],
        [-1],
    ]
    assert encode_columns({"Mass": "1,0,1", "Edema": "+,,", "is_AP": "1,0,0", "source": "n,n,s"}, "all")[1] == [
        [1, 1],
        [0, 0],
        [1, -1],
    ]
    assert encode_columns({"Mass": "1,,0", "Edema": ",,1"}, "all")[1] == [[1, 0], [-1, -1], [0, 1]]
    assert encode_columns({"Mass": "1,,0", "Edema": ",,1"}, "all", map_labels={"": "0"})[1] == [[1, 0], [0, 0], [0, 1]]
    assert encode_columns({"Mass": "yes,No,TRUE,?", "Edema": "0,0,1,1"}, "all")[1] == [[1, 0], [0, 0], [1, 1], [-1, 1]]


@pytest.mark.parametrize(
    ("columns", "findings", "message"),
    [
        ({"label": "Mass,,Edema"}, "all", "label is empty.* 1 row"),
        ({"label": "Mass,pending,Edema"}, "all", r"'pending' \(1 row\)"),
        ({"label": "Mass,Mass;Edema,Edema"}, "all", "label_separator=';'"),
        ({"label": "Pleural_Thickening,Pleural Thickening,Mass"}, "all", "'Pleural.Thickening'.*'Pleural.Thickening'"),
        ({"label": "Mass,Edema"}, "Hernia", "'Hernia'.*Edema, Mass"),
        ({"label": "normal,No Finding"}, "all", "No findings.*label_column"),
        ({"Mass": "1,,x", "Edema": ",,1"}, "all", "1 row.*`where`"),
        ({"Mass": "1,0," * 10 + "2", "Edema": "0,1," * 10 + "1"}, "all", "'Mass'.*'2'"),
        ({"Mass": "1,0"}, "Mass,c", "'c'.*label_column"),
        ({"path": "a,a,b", "Mass": "1,0,0", "Edema": "0,1,0"}, "all", r"same path.*a\.png"),
        ({"path": "a,a,b", "label": "Mass,Edema,Mass", "seen": "1,0,0"}, "all", "'seen'.*'present'"),
        ({"label": "Mass,unknown,Edema"}, "all", "'unknown': 'FINDING'"),
        ({"age": "31,40"}, "all", "age.*label_column"),
    ],
)
def test_encode_rejects_ambiguous_findings(columns, findings, message):
    with pytest.raises(fastcxr.InputError, match=message):
        encode_columns(columns, findings)


def test_encode_reads_long_format_findings():
    long = {"path": "a,a,b,b,c,c", "finding": "Mass,Edema," * 2 + "Mass,Edema", "Present": "0,1,0,0,1,1"}
    assert encode_columns(long, "all") == (("Edema", "Mass"), [[1, 0], [0, 0], [1, 1]])
    both = {"path": "a,a,b", "label": "Mass,Edema,Mass", "Mass": "1,0,1", "Edema": "0,1,0"}
    assert encode_columns(both, "Edema,Mass")[1] == encode_columns(both, "all")[1] == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("model_name", "dataset_name"), [("Effusion", "Pleural Effusion"), ("Pleural Effusion", "Effusion")]
)
@pytest.mark.parametrize("labels_seen", [None, ("Edema",)])
def test_encode_rejects_similar_finding_name(model_name, dataset_name, labels_seen):
    def load_labels(*labels):
        return fastcxr.load_dataset(pd.DataFrame({"path": ["a.png", "b.png", "c.png"], "label": labels}), tags=False)

    encoder = MultilabelEncoder(names=("Edema", model_name), labels_seen=labels_seen)
    with pytest.raises(fastcxr.InputError, match=f"'{dataset_name}': '{model_name}'"):
        encoder.encode(load_labels("Edema", dataset_name, "normal"))
    assert encoder.encode(load_labels("Edema", "normal", "normal"))[1].tolist() == [[1, -1], [0, -1], [0, -1]]


@pytest.mark.slow
@pytest.mark.parametrize("findings", ["all", None])
def test_verdict_reports_shortcut_for_single_class_or_finding(findings):
    names = tuple("abcd")
    task = (
        MultilabelTask(MultilabelEncoder(names=names)) if findings else MulticlassTask(MulticlassEncoder(names=names))
    )
    rng, groups = np.random.default_rng(0), np.arange(400)
    y_true = np.eye(4, dtype=np.int8)[groups % 4] if findings else groups % 4
    regression_targets = task.encoder.get_regression_targets(y_true)
    features = DatasetFeatures(
        EMPTY_FEATURES, regression_targets + 0.3 * rng.standard_normal(regression_targets.shape), {}, groups, {}
    )
    dataset = fastcxr.load_dataset(
        pd.DataFrame({"path": [f"{row}.png" for row in groups], "patient": groups}), tags=False
    )
    image_records = [ImageRecord("", "", "", 1, 1)] * 400
    study = PreparedDataset(
        InputRows.from_dataset(dataset),
        task,
        y_true,
        {},
        groups,
        groups,
        [],
        image_records,
        regression_targets[:, :0],
        [],
        features,
    )
    head, split = task.adapt_recipe(Recipe("aligned")).build()[1:], build_fold_split(study, 4, 0)
    held_out, _ = cross_validate(study, [(EMPTY_FEATURES, head)], split, 0)
    border = np.c_[regression_targets[:, 0], np.zeros((400, 3))] + 0.1 * rng.standard_normal(regression_targets.shape)
    overall, by_class = task.compute_ranking_metric(ScoredRows(y_true, groups, split.folds), border, 0)
    result = Evaluation(held_out, compute_performance(held_out), baselines={"border": overall | {"by_class": by_class}})
    assert not result.close_baselines
    assert result.verdict[0] == "serious"
    assert "for a (border 1.00)" in result.verdict[1]


def test_encode_parses_and_validates_scores():
    assert_allclose(
        encode_columns({"Brixia": "3,,NA,4.5,mild"}, None, "brixia", {"mild": "1"})[1], [3, np.nan, np.nan, 4.5, 1]
    )
    for values, message in {
        "3,4+,5": r"'4\+'.*NUMBER",
        "3,4,999": r"999 \(1 row\)",
        "0,18,-9": r"-9 \(1 row\)",
        "0,3,9": r" 9 \(1 row\)",
        "3|4,5": r"several scores, '3\|4'",
        "0,4,-1": r"-1 \(1 row\)",
        "3,3": "'s'.* 2 distinct",
    }.items():
        with pytest.raises(fastcxr.InputError, match=message):
            encode_columns({"s": values}, None, "s")
    assert encode_columns({"s": "-2,-1,1"}, None, "s")[1] == [-2, -1, 1]


def test_bootstrap_multilabel_metrics_match_scikit_learn(rng):
    y_true = rng.random((2, 900)) < [[0.05], [0.4]]
    scores, folds = np.round(y_true + rng.standard_normal(y_true.shape), 1), np.zeros(900, int)
    binaries = [
        BinaryPredictions(slice(None), labels, finding_scores > 0.5, finding_scores)
        for labels, finding_scores in zip(y_true, scores, strict=True)
    ]
    bootstrap = Bootstrap(binaries, np.arange(900) // 3, folds, 0, 200, curves=True)
    for name, reference_metric in {"auc": roc_auc_score, "average_precision": average_precision_score}.items():
        assert_allclose(
            [estimates[name]["value"] for estimates in bootstrap.compute_binary_estimates()],
            reference_metric(y_true.T, scores.T, average=None),
        )
        assert bootstrap.compute_mean_estimates()[name]["value"] == pytest.approx(reference_metric(y_true.T, scores.T))


@pytest.mark.slow
def test_bootstrap_intervals_cover_true_values(rng):
    def draw_sample(patients):
        groups = np.repeat(np.arange(patients), 2)
        grade = rng.standard_normal(patients)[groups]
        return groups, grade, grade + rng.standard_normal(patients)[groups] + 0.3 * rng.standard_normal(len(groups))

    def compute_estimates(groups, grade, scores, resamples):
        binaries = [BinaryPredictions(slice(None), grade > cutoff, scores > 0, scores) for cutoff in (0, 1.2)]
        bootstrap = Bootstrap(binaries, groups, 0 * groups, 0, resamples, curves=True)
        regression_metrics = compute_regression_metrics(grade, scores, 0 * grade, groups, 0 * groups, 0, resamples)
        precision = (
            bootstrap.compute_binary_estimates()[1]["average_precision"],
            bootstrap.compute_mean_estimates()["average_precision"],
        )
        return [
            *precision,
            bootstrap.compute_mean_estimates()["auc"],
            regression_metrics["spearman"],
            regression_metrics["mae"],
        ]

    true_values = np.array([estimate["value"] for estimate in compute_estimates(*draw_sample(100_000), 0)])
    limits = np.array(
        [
            [(estimate["low"], estimate["high"]) for estimate in compute_estimates(*draw_sample(120), 200)]
            for _ in range(120)
        ]
    )
    assert ((limits[..., 0] <= true_values) & (true_values <= limits[..., 1])).mean(axis=0).min() > 0.89


@pytest.mark.slow
def test_commands_support_multilabel_task(store, table, run, tmp_path):
    outputs = ["--json", tmp_path / "r.json", "--report", tmp_path / "r.html", "--predictions", tmp_path / "p.csv"]
    assert "AUC (95% interval)" in run("evaluate", store, *FAST_OPTIONS, "--findings", "all", *outputs).output
    result, held_out = json.loads((tmp_path / "r.json").read_text()), pd.read_csv(tmp_path / "p.csv")
    assert list(result["per_class"]) == ["large heart", "opacity"]
    assert result["metrics"]["auc"]["value"] == pytest.approx(
        np.mean([metrics["auc"]["value"] for metrics in result["per_class"].values()])
    )
    assert min(metrics["auc"]["value"] for metrics in result["per_class"].values()) > 0.7
    opacity = held_out.label.str.contains("opacity"), held_out.p_opacity
    assert result["per_class"]["opacity"]["average_precision"]["value"] == pytest.approx(
        average_precision_score(*opacity)
    )

    model, test = tmp_path / "model", ["--where", "split == test"]
    run("train", store, "--recipe", "aligned", "--findings", "all", "--where", "split == train", "-o", model)
    assert "Findings:" in run("info", model).output
    run(
        "predict",
        model,
        table,
        *test,
        "-o",
        tmp_path / "new.csv",
        "--explain",
        tmp_path / "maps",
        "--where",
        "age < 40",
    )
    run("score", model, table, *test, "--predictions", tmp_path / "scored.csv", "--report", tmp_path / "s.html")
    run(
        "evaluate",
        store,
        *FAST_OPTIONS[:2],
        "--findings",
        "all",
        "--test-where",
        test[1],
        "--predictions",
        tmp_path / "e.csv",
    )
    new, scored, evaluated = (
        pd.read_csv(tmp_path / f"{name}.csv", index_col="path") for name in ("new", "scored", "e")
    )
    assert list(new.columns) == ["prediction", "p_large heart", "p_opacity", "evidence", "evidence_for"]
    assert_allclose(scored.filter(like="p_"), evaluated.filter(like="p_"), atol=1e-4)
    assert new.prediction.tolist() == scored.prediction[new.index].tolist()
    assert "was trained on" in run("score", model, table, status=2).output

    run("extract", table, "--model", model, *test, "-o", tmp_path / "odds", "-j", 1)
    odds = fastcxr.open_features(tmp_path / "odds")
    assert odds.feature_names == ["log_odds_large heart", "log_odds_opacity"]
    assert_allclose(1 / (1 + np.exp(-odds.features[:])), scored.filter(like="p_"), atol=1e-4)
    run("evaluate", tmp_path / "odds", *FAST_OPTIONS, "--positive", "opacity", "--no-baselines")
    run("compare", store, *FAST_OPTIONS, "--findings", "all", "--vary", "penalty=1,10", "--report", tmp_path / "c.html")
    assert "mean AUC" in run("audit", table, "--findings", "all", "--report", tmp_path / "a.html").output


@pytest.mark.slow
def test_commands_support_regression_task(store, table, run, tmp_path):
    score = ["--score-column", "Severity"]
    outputs = ["--json", tmp_path / "r.json", "--report", tmp_path / "r.html", "--predictions", tmp_path / "p.csv"]
    run("evaluate", store, *FAST_OPTIONS, *score, "--clinical", "age", *outputs)
    metrics, held_out = json.loads((tmp_path / "r.json").read_text())["metrics"], pd.read_csv(tmp_path / "p.csv")
    assert metrics["spearman"]["value"] == pytest.approx(spearmanr(held_out.label, held_out.prediction)[0])
    assert metrics["mae"]["value"] == pytest.approx((held_out.label - held_out.prediction).abs().mean())
    assert metrics["mae"]["high"] < metrics["mae_of_mean"]["value"]
    assert "Predicted against true" in (tmp_path / "r.html").read_text("utf-8")

    model, test = tmp_path / "model", ["--where", "split == test"]
    run(
        "train",
        table,
        "--recipe",
        "hog-dcv",
        *score,
        "--where",
        "split == train",
        "-o",
        model,
        "--tune",
        "penalty=0.3,3",
        "--set",
        "cell_size=32",
    )
    run(
        "predict",
        model,
        table,
        *test,
        "-o",
        tmp_path / "new.csv",
        "--explain",
        tmp_path / "maps",
        "--where",
        "age < 40",
    )
    assert pd.read_csv(tmp_path / "new.csv").prediction.between(0, 10).all()
    assert "MAE reduction" in run("score", model, table, *test).output
    assert "from 0 to 10" in run("info", model).output
    compared = fastcxr.compare(
        store, "aligned", score_column="severity", vary={"penalty": [1e6, 1]}, metric="mae", folds=3
    )
    assert compared.best == min(compared.results, key=lambda name: compared.results[name].metrics["mae"]["value"])
    assert "rank correlation" in run("audit", table, *score, "--report", tmp_path / "a.html").output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--findings", "all", "--positive", "opacity"], "--positive, --findings and --score-column"),
        (["--score-column", "severity", "--reducer", "dcv"], "--reducer dcv"),
        (["--score-column", "severity", "--classifier", "svm"], "--classifier ridge"),
        (["--score-column", "severity", "--clinical", "Severity"], "'severity'"),
        (["--score-column", "severity", "--target-sensitivity", 0.9], "--positive LABEL"),
        (["--findings", "all", "--folds", 30], "30 positive and 30 negative"),
        (["--findings", "all", "--classifier", "svm", "--scheduler", "x"], "DCV"),
    ],
)
def test_evaluate_rejects_incompatible_options(store, run, options, message):
    assert message in run("evaluate", store, "--recipe", "aligned", *options, status=2).output


def test_evaluate_reports_and_excludes_rare_finding(table, caplog):
    rows = pd.read_csv(table)
    rows.loc[rows.patient == "phantom-001", "label"] += "|hernia"
    dataset, recipe = fastcxr.load_dataset(rows, root=table.parent), fastcxr.make_recipe("hog-dcv", cell_size=64)
    result = fastcxr.evaluate(dataset, recipe, findings="all", folds=3, baselines=False, target_sensitivity=0.9)
    assert (list(result.per_class), result.to_dict()["too_rare"]) == (["large heart", "opacity"], ["hernia"])
    assert "hernia (1)" in caplog.text
    assert "hernia" in result.verdict[1]


@pytest.mark.slow
def test_evaluate_accepts_test_set_with_binary_columns(table):
    rows, recipe = pd.read_csv(table), make_pipeline(fastcxr.HOG(64), LogisticRegression())
    binary_table = rows[["path", "patient"]].join(rows.label.str.get_dummies())[rows.split == "test"]
    train, *tests = (
        fastcxr.load_dataset(subset, root=table.parent)
        for subset in (
            rows[rows.split == "train"],
            rows[rows.split == "test"],
            binary_table,
            binary_table.drop(columns="large heart"),
        )
    )
    from_label_column, columns, from_fewer_columns = (
        fastcxr.evaluate(train, recipe, findings="all", test=test_set, baselines=False) for test_set in tests
    )
    assert from_label_column.per_class == columns.per_class
    assert from_fewer_columns.per_class["large heart"]["auc"]["value"] is None
    assert from_fewer_columns.metrics["auc"]["value"] == from_label_column.per_class["opacity"]["auc"]["value"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "task"),
    [
        (fastcxr.make_recipe("anomaly", size=64), {"findings": "opacity"}),
        (fastcxr.make_recipe("bof", size=64, n_words=8, clinical="age"), {"findings": "all"}),
        (
            fastcxr.make_recipe(features="lbp", harmonise="sex", reducer="pca", n_components=5),
            {"score_column": "severity"},
        ),
        (make_pipeline(fastcxr.HOG(64), Ridge()), {"score_column": "severity"}),
    ],
)
def test_train_supports_other_recipes_for_findings_and_scores(table, recipe, task, tmp_path):
    model = fastcxr.train(table, recipe, **task)
    fastcxr.save_model(model, tmp_path / "model")
    predicted = fastcxr.predict(fastcxr.load_model(tmp_path / "model"), table)
    pd.testing.assert_frame_equal(predicted, fastcxr.predict(model, table))
    assert predicted.iloc[:, -1].nunique() > 10


@pytest.mark.slow
def test_evaluate_excludes_few_duplicates_across_split(table, monkeypatch, caplog):
    rows = pd.read_csv(table)
    rows = pd.concat([rows, rows[rows.split == "test"][:1].assign(split="train", patient="another")])
    parameters = {"positive": "opacity", "test_where": "split == test", "baselines": False}
    dataset, recipe = (
        fastcxr.load_dataset(rows, root=table.parent, label_separator="|"),
        fastcxr.make_recipe("hog-dcv", cell_size=64),
    )
    with pytest.raises(fastcxr.InputError, match="shares an image"):
        fastcxr.evaluate(dataset, recipe, **parameters)
    for name in ("_MAX_EXCLUDED_FRACTION", "_MAX_SHARED_FRACTION"):
        monkeypatch.setattr(f"fastcxr.workflows.evaluation.splits.{name}", 0.3)
    result, clean = (fastcxr.evaluate(data, recipe, **parameters) for data in (dataset, table))
    assert "Excluded 1 training image" in caplog.text
    assert_allclose(result.probabilities[result.test_rows], clean.probabilities[clean.test_rows], atol=1e-3)
