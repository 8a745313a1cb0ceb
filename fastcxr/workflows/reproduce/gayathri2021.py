"""Gayathri et al. 2021: COVID against other classes, by ImageNet logits, a sparse autoencoder and a small network."""

from itertools import combinations
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.text_table import Table, format_metric
from fastcxr._utils.validation import validate_names
from fastcxr.base import get_steps_before_classifier
from fastcxr.exceptions import InputError
from fastcxr.features.cnn import CNNFeatures
from fastcxr.features.networks.backbones import BackboneUnavailableError
from fastcxr.features.probes import Thumbnail
from fastcxr.workflows.reproduce.common import (
    Reproduction,
    Setup,
    build_fold_schemes,
    compute_point_metrics,
    score_heads,
)

FOLD_COUNT = 10
BACKBONES = ("xception", "inception-resnet-v2", "efficientnet-b0", "resnet-101", "darknet-53")
CLASSIFIERS = ("network", "linear-svm", "medium-gaussian-svm", "medium-knn", "bagged-trees", "fine-tree")
PIXELS = "pixels, 48 × 48"
PUBLISHED = {  # accuracy and AUC, with the network
    ("efficientnet-b0", "none"): (0.9321, 0.9756),
    ("resnet-101", "none"): (0.9216, None),
    ("inception-resnet-v2", "none"): (0.9149, None),
    ("xception", "none"): (0.9081, None),
    ("darknet-53", "none"): (0.8604, None),
    ("xception + efficientnet-b0", "none"): (0.9301, None),
    ("xception + inception-resnet-v2", "autoencoder"): (0.9578, 0.9821),
    ("xception + inception-resnet-v2", "pca"): (0.8899, 0.9469),
    ("xception + inception-resnet-v2", "cfs"): (0.8556, 0.9326),
    ("xception + resnet-101", "autoencoder"): (None, 0.9893),
    (PIXELS, "autoencoder"): (0.8528, 0.9217),
}
_HEADER = [
    "features",
    "reducer",
    "classifier",
    "accuracy: published",
    "image folds",
    "patient folds",
    "AUC: published",
    "image folds",
    "patient folds",
]


def run_experiments(setup: Setup) -> Reproduction:
    requested = validate_names(setup.backbones or BACKBONES, "backbones", separator=",")
    available = [name for name in requested if _is_backbone_available(name, required=bool(setup.backbones))]
    if not available:
        raise InputError(
            "None of the paper's networks is available. Specify weight directories or other networks with "
            f"{format_parameter('backbones')}."
        )
    extractor = setup.build_steps("cnn-sae", backbones=available)[0]
    prepared = setup.prepare_rows(extractor, positive=setup.positive, probes={PIXELS: Thumbnail(side=48)})
    blocks = np.split(np.asarray(prepared.features.matrix), extractor[0].make_batch_extractor().bounds[1:-1], axis=1)
    features = dict(zip(available, blocks, strict=True)) | dict(prepared.features.probed)
    schemes = build_fold_schemes(prepared.y_true, prepared.groups, FOLD_COUNT, setup.seed)

    def build_rows(
        names: tuple[str, ...], reducer: str, classifiers: tuple[str, ...] = ("network",)
    ) -> list[list[Any]]:
        """Return a table row for each of `classifiers`, on the concatenated features `names` after `reducer`."""
        label, reproduced = " + ".join(names), {}
        if all(name in features for name in names):
            heads = {name: setup.build_steps("cnn-sae", reducer="none", classifier=name)[1] for name in classifiers}
            reducers = [
                ("reducer", step)
                for step in get_steps_before_classifier(setup.build_steps("cnn-sae", reducer=reducer)[1])
            ]
            scaler = [("scaler", StandardScaler())] if reducer != "autoencoder" else []  # as Weka's PCA does
            X = np.hstack([features[name] for name in names])
            runs = [score_heads(Pipeline(scaler + reducers), heads, X, prepared.y_true, *scheme) for scheme in schemes]
            reproduced = {
                name: [
                    compute_point_metrics(prepared.y_true, run[name], prepared.task.positive_index or 0) for run in runs
                ]
                for name in heads
            }
        rows = []
        for name in classifiers:
            published = PUBLISHED.get((label, reducer), (None, None)) if name == "network" else (None, None)
            row = [label, reducer, name]
            for metric, published_value in zip(("accuracy", "auc"), published, strict=True):
                row += [
                    format_metric(published_value),
                    *([format_metric(run[metric]) for run in reproduced[name]] if reproduced else ["not run"] * 2),
                ]
            rows += [row] if reproduced or any(published) else []
        return rows

    pairs = list(combinations(requested, 2))
    main_pair = next((pair for pair in pairs if set(pair) <= set(available)), tuple(available))
    rows_by_title = {
        "Single networks": [row for name in requested for row in build_rows((name,), "none")],
        "Pairs": [
            row
            for pair in pairs
            for reducer in ("none", "autoencoder")
            if (pair, reducer) != (main_pair, "autoencoder")
            for row in build_rows(pair, reducer)
        ],
        "Reducers and classifiers": build_rows(main_pair, "autoencoder", CLASSIFIERS)
        + [
            row
            for pair in dict.fromkeys([main_pair, *pairs[:1]])
            for reducer in ("pca", "cfs")
            for row in build_rows(pair, reducer)
        ],
        "No network": build_rows((PIXELS,), "autoencoder"),
    }
    tables = [Table(title, _HEADER, rows, text_columns=3) for title, rows in rows_by_title.items() if rows]
    note = "Every step is refitted in each fold. The paper reduced all rows before making its folds."
    tables[-1] = tables[-1]._replace(note=note)
    return Reproduction("Gayathri et al. 2021", prepared, setup.seed, tables)


def _is_backbone_available(name: str, required: bool) -> bool:
    try:
        CNNFeatures([name]).get_extractors()
    except BackboneUnavailableError as error:
        if required:
            raise
        log.warning(format_message("Not run: {}", error))
        return False
    return True
