"""Ashour et al. 2021: COVID against normal by a bag of SURF words, for two vocabularies and every classifier."""

from sklearn.preprocessing import FunctionTransformer

from fastcxr._utils.text_table import Table, format_metric
from fastcxr.workflows.reproduce.common import (
    SCHEMES,
    Reproduction,
    Setup,
    build_fold_schemes,
    compute_point_metrics,
    find_label_index,
    score_heads,
)

VOCABULARY_SIZES = (150, 200)
FOLD_COUNT = 5
CLASSIFIERS = (
    "subspace-discriminant",
    "bagged-trees",
    "fine-knn",
    "medium-knn",
    "coarse-knn",
    "cosine-knn",
    "linear-svm",
    "cubic-svm",
    "fine-gaussian-svm",
    "medium-gaussian-svm",
    "coarse-gaussian-svm",
    "fine-tree",
    "medium-tree",
    "coarse-tree",
)


def run_experiments(setup: Setup) -> Reproduction:
    extractors = {n_words: setup.build_steps("bof", n_words=n_words)[0] for n_words in VOCABULARY_SIZES}
    prepared = setup.prepare_rows(extractors[VOCABULARY_SIZES[0]], setup.positive, setup.normal)
    covid_index = find_label_index(setup.positive, prepared.task.names)
    heads = {name: setup.build_steps("bof", classifier=name)[1] for name in CLASSIFIERS}
    schemes, tables = build_fold_schemes(prepared.y_true, prepared.groups, FOLD_COUNT, setup.seed), []
    for n_words, extractor in extractors.items():
        X = prepared.with_features(extractor).get_samples(heads["fine-knn"])
        runs = [score_heads(FunctionTransformer(), heads, X, prepared.y_true, *scheme) for scheme in schemes]
        rows = []
        for name in heads:
            reproduced = [compute_point_metrics(prepared.y_true, scores[name], covid_index) for scores in runs]
            published = "above 0.980" if (name, n_words) == ("subspace-discriminant", 200) else "-"
            rows.append(
                [
                    name,
                    published,
                    *(
                        format_metric(metrics[metric])
                        for metric in ("accuracy", "sensitivity", "specificity")
                        for metrics in reproduced
                    ),
                ]
            )
        header = [
            "classifier",
            "published accuracy",
            *SCHEMES,
            "sensitivity: image",
            "patient",
            "specificity: image",
            "patient",
        ]
        tables.append(Table(f"{n_words} words", header, rows))
    note = (
        "The paper's tables could not be recovered. Its text reports that the ensemble exceeded an earlier 98.04 %, "
        "that 200 words outperformed 150, and that fine KNN outperformed medium KNN. Here the vocabulary is refitted "
        "in every fold."
    )
    tables[-1] = tables[-1]._replace(note=note)
    return Reproduction("Ashour et al. 2021", prepared, setup.seed, tables)
