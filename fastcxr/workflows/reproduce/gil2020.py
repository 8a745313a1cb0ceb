"""Gil et al. 2020: four experiments on HoG, DCV and a linear SVM. As in the paper, the SVM is uncalibrated."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

from fastcxr._utils.text_table import Table, format_metric, format_p_value
from fastcxr._utils.typing import Floats, Indices
from fastcxr.metrics.statistical_tests import compare_on_folds
from fastcxr.model_selection.folds import predict_out_of_fold
from fastcxr.models.calibration import compute_class_scores
from fastcxr.models.svm import SVM
from fastcxr.reduction.dcv import DCV
from fastcxr.tables.values import normalize_category
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.evaluation.subgroups import (
    STAGES,
    compute_stage_sensitivity,
    read_durations,
)
from fastcxr.workflows.reproduce.common import (
    SCHEMES,
    Reproduction,
    ScatterPlot,
    Setup,
    build_fold_schemes,
    compute_point_metrics,
    find_label_index,
)

CELL_SIZES = (4, 8, 16, 32)
FOLD_COUNT = 15  # in the released code, which matches the published metrics; the text says 10
PUBLISHED_BY_CELL = {"precision": (0.7651, 0.8032, 0.8346, 0.7910), "sensitivity": (0.8905, 0.8476, 0.8810, 0.8317)}
PUBLISHED_P = {  # pairs in the order 4-8, 4-16, 4-32, 8-16, 8-32, 16-32
    "precision": (0.2473, 0.0379, 0.4285, 0.3374, 0.7105, 0.1861),
    "sensitivity": (0.1817, 0.7643, 0.0698, 0.2969, 0.6176, 0.1264),
}
SUBSET_METRICS = ("accuracy", "sensitivity", "specificity", "precision")
PUBLISHED_SUBSETS = ((0.96, 0.98, 0.93, 0.96), (0.93, 0.94, 0.92, 0.95), (0.96, 0.98, 0.93, 0.96))
PUBLISHED_STAGES, PUBLISHED_STAGE_P = (0.89, 0.93, 0.94), 0.8284


def run_experiments(setup: Setup) -> Reproduction:
    prepared, points = setup.prepare_rows(setup.build_steps("hog-dcv", cell_size=CELL_SIZES[0])[0]), {}
    dcv = DCV(n_jobs=setup.n_jobs)
    for cell_size in CELL_SIZES:  # one at a time: the features of the smallest cell take 1.4 MB per image
        prepared = prepared.with_features(setup.build_steps("hog-dcv", cell_size=cell_size)[0])
        points[cell_size], prepared = (
            _compute_gram_coordinates(dcv.compute_gram(prepared.features.matrix)),
            prepared.drop_features(),
        )
    covid_index, model = find_label_index(setup.positive, prepared.task.names), make_pipeline(dcv, SVM())

    def cross_validate(cell_size: int, rows: Indices) -> list[tuple[Indices, Floats]]:
        y_true, X = np.unique(prepared.y_true[rows], return_inverse=True)[1], points[cell_size][rows]
        schemes = build_fold_schemes(y_true, prepared.groups[rows], FOLD_COUNT, setup.seed)
        return [
            (folds, predict_out_of_fold(model, X, y_true, groups, folds, compute_class_scores))
            for groups, folds in schemes
        ]

    by_cell = {cell_size: cross_validate(cell_size, np.arange(len(prepared.y_true))) for cell_size in CELL_SIZES}
    reduction, scatters = _compare_reducers(points[4], prepared, setup.seed)
    tables = [reduction, *_compare_cell_sizes(by_cell, prepared.y_true, covid_index)]
    tables += _score_class_subsets(prepared, setup, cross_validate) + _score_stages(
        by_cell[16], prepared, covid_index, setup.seed
    )
    return Reproduction("Gil et al. 2020", prepared, setup.seed, tables, scatters)


def _compute_gram_coordinates(gram: NDArray[Any]) -> Floats:
    """Return points with the same inner products as the features, in as many dimensions as there are images."""
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0)), gram.dtype)


def _compare_reducers(points: Floats, prepared: PreparedDataset, seed: int) -> tuple[Table, list[ScatterPlot]]:
    """Run experiment 1: return the nearest-centroid accuracy and a scatter plot for each reducer."""
    X, y_true = points.astype(np.float64), prepared.y_true
    accuracies: dict[str, list[str]] = {}
    scatters = []
    for _, folds in build_fold_schemes(y_true, prepared.groups, 5, seed):
        is_test = folds < max(1, round(0.4 * (folds.max() + 1)))
        means = np.stack([X[~is_test & (y_true == index)].mean(axis=0) for index in range(y_true.max() + 1)])
        basis = np.linalg.qr((means[1:] - means[0]).T)[0]
        embeddings = {
            "PCA": PCA(3, random_state=seed).fit(X[~is_test]).transform(X),
            "kernel PCA": KernelPCA(3, kernel="rbf", gamma=0.5 / X[~is_test].var(axis=0).sum(), random_state=seed)
            .fit(X[~is_test])
            .transform(X),
            "LDA": LinearDiscriminantAnalysis().fit(X[~is_test] @ basis, y_true[~is_test]).transform(X @ basis),
            "DCV": DCV().fit(X[~is_test], y_true[~is_test]).transform(X),
        }
        scatters = [ScatterPlot(name, points, y_true, is_test) for name, points in embeddings.items()]
        for name, points in embeddings.items():
            is_correct = NearestCentroid().fit(points[~is_test], y_true[~is_test]).predict(points) == y_true
            accuracies.setdefault(name, []).extend(
                format_metric(is_correct[rows].mean()) for rows in (~is_test, is_test)
            )
    header = ["reducer", "image split: training", "test", "patient split: training", "test"]
    note = (
        "Accuracy of the nearest class mean, with cells of 4 and 60 % for training. The paper selected DCV by "
        "inspecting scatter plots; the report shows those of the patient split."
    )
    return Table("1. Reduction", header, [[name, *row] for name, row in accuracies.items()], note), scatters


def _compare_cell_sizes(
    by_cell: dict[int, list[tuple[Indices, Floats]]], y_true: Indices, covid_index: int
) -> list[Table]:
    """Run experiment 2: return the mean metrics of each HoG cell size, and the p-values of their differences."""
    means, pairs = [], []
    for metric, published in PUBLISHED_BY_CELL.items():
        tests = []
        for scheme in range(len(SCHEMES)):
            by_fold = [
                [
                    compute_point_metrics(y_true[folds == fold], scores[folds == fold], covid_index)[metric]
                    for fold in range(folds.max() + 1)
                ]
                for folds, scores in (by_cell[cell_size][scheme] for cell_size in CELL_SIZES)
            ]
            tests.append(compare_on_folds(np.nan_to_num(by_fold).T))
        means += [
            [
                metric,
                cell_size,
                format_metric(published[index]),
                *(format_metric(test["means"][index]["value"]) for test in tests),
            ]
            for index, cell_size in enumerate(CELL_SIZES)
        ]
        for published_p, by_image, by_patient in zip(
            PUBLISHED_P[metric], tests[0]["pairs"], tests[1]["pairs"], strict=True
        ):
            p_values = [
                by_image["p_unadjusted"],
                *(by_patient[key] for key in ("p_unadjusted", "p_tukey", "p_corrected_holm")),
            ]
            pairs.append(
                [
                    metric,
                    f"{CELL_SIZES[by_image['first']]} and {CELL_SIZES[by_image['second']]}",
                    *map(format_p_value, [published_p, *p_values]),
                ]
            )
    note = "The published p-values are unadjusted, as are the next two columns. The last two are on patient folds."
    return [
        Table(
            "2. Cell size: COVID among all classes, mean over folds", ["metric", "cell", "published", *SCHEMES], means
        ),
        Table(
            "2. Cell size: p of each difference",
            ["metric", "cells", "published", *SCHEMES, "Tukey", "corrected, Holm"],
            pairs,
            note,
            2,
        ),
    ]


def _score_class_subsets(
    prepared: PreparedDataset, setup: Setup, cross_validate: Callable[[int, Indices], list[tuple[Indices, Floats]]]
) -> list[Table]:
    """Run experiment 3: return the metrics of COVID against each subset of the other classes."""
    rows, names = [], list(map(normalize_category, prepared.task.names))
    subsets = [(setup.normal,), ("pneumonia",), ("pneumonia", setup.normal)]
    for others, published in zip(subsets, PUBLISHED_SUBSETS, strict=True):
        if not all(normalize_category(label) in names for label in others):
            continue
        class_indices = [find_label_index(label, prepared.task.names) for label in (setup.positive, *others)]
        subset_rows = np.flatnonzero(np.isin(prepared.y_true, class_indices))
        y_true = np.searchsorted(sorted(class_indices), prepared.y_true[subset_rows])
        reproduced = [
            compute_point_metrics(y_true, scores, sorted(class_indices).index(class_indices[0]))
            for _, scores in cross_validate(16, subset_rows)
        ]
        for metric, published_value in zip(SUBSET_METRICS, published, strict=True):
            rows.append(
                [
                    " / ".join((setup.positive, *others)),
                    metric,
                    f"{published_value:.2f}",
                    *(format_metric(result[metric]) for result in reproduced),
                ]
            )
    note = (
        "The published three-class row repeats the first and is not comparable: its script loaded no pneumonia image."
    )
    return (
        [Table("3. Class subsets, cells of 16", ["classes", "metric", "published", *SCHEMES], rows, note, 2)]
        if rows
        else []
    )


def _score_stages(
    runs: list[tuple[Indices, Floats]], prepared: PreparedDataset, covid_index: int, seed: int
) -> list[Table]:
    """Run experiment 4: return the sensitivity for COVID by days since onset."""
    offsets = read_durations(prepared.dataset, "offset")
    is_covid = prepared.y_true == covid_index
    results = [
        compute_stage_sensitivity(
            offsets[is_covid],
            scores[is_covid].argmax(axis=1) == covid_index,
            prepared.groups[is_covid],
            folds[is_covid],
            seed,
        )
        for folds, scores in runs
    ]
    reproduced = [result for result in results if result]
    if not reproduced:
        return [Table("4. Stage", [], [], "Not run: no COVID image has an offset.")]
    rows = [
        [
            stage,
            reproduced[0]["stages"][stage]["images"],
            f"{published_value:.2f}",
            *(format_metric(result["stages"][stage]["sensitivity"]["value"]) for result in reproduced),
        ]
        for stage, published_value in zip(STAGES, PUBLISHED_STAGES, strict=True)
    ]
    rows.append(
        [
            "ANOVA p",
            "",
            format_p_value(PUBLISHED_STAGE_P),
            *(format_p_value(result["p_anova"]) for result in reproduced),
        ]
    )
    rows.append(["exact p", "", "-", *(format_p_value(result["p_exact"]) for result in reproduced)])
    return [Table("4. Stage: fraction of COVID images detected", ["offset", "images", "published", *SCHEMES], rows)]
