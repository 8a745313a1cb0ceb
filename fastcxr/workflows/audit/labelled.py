"""The part of an audit that needs labels: what predicts them, other than the pathology."""

from dataclasses import replace

from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, log
from fastcxr._utils.severity import Severity
from fastcxr.datasets.dataset import Dataset
from fastcxr.features.base import Feature
from fastcxr.features.hog import HOG
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.base import Task
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, prepare_dataset, split_recipe
from fastcxr.workflows.data.pretraining import mark_pretraining_rows
from fastcxr.workflows.evaluation import baselines
from fastcxr.workflows.evaluation.shortcuts import CheckResult, ShortcutChecks


def _make_probes() -> dict[str, Feature]:
    return {"whole": HOG(), **baselines.PROBES}


def prepare_labelled_dataset(dataset: Dataset, task: Task, extractor: Pipeline, has_pixels: bool) -> PreparedDataset:
    """Read the labelled rows of `dataset` with `extractor` or, without `has_pixels`, from their store."""
    # A store records the hashes, sizes and formats of its images, so some checks run without the image files.
    if not has_pixels:
        extractor = split_recipe(Recipe().with_inputs(dataset), InputRows.from_dataset(dataset))[0]
    return prepare_dataset(
        InputRows.from_dataset(replace(dataset, stored=None) if has_pixels else dataset),
        task,
        extractor,
        min_patients=3,
        purpose="an audit",
        probes=_make_probes() if baselines.select_probes(dataset) else {},
        skip_unreadable=True,
        report_duplicates=False,
    )


def check_shortcuts(
    prepared: PreparedDataset, has_pixels: bool, harmonise: str | None, seed: int, n_jobs: int | None
) -> list[CheckResult]:
    """Return the results of the checks that fit a classifier."""
    checks = ShortcutChecks(prepared, baselines.sample_baseline_rows(prepared, seed), seed, n_jobs)
    if has_pixels:
        features = baselines.compute_probe_features(prepared, checks.rows, _make_probes())
    elif _has_seen_labels(prepared, prepared.features.extractor):
        features = {"whole": prepared.perceptual_hashes[checks.rows]}
    else:
        features = {"whole": prepared.features.matrix[checks.rows]}
    model = baselines.BaselineModel(features.pop("whole"), n_jobs)
    whole_image, _ = checks.score_model(model)

    def check_probe(name: str, subject: str, max_severity: Severity = Severity.SERIOUS) -> CheckResult:
        return checks.check_features(name, features.get(name), subject, whole_image, max_severity)

    source_result = checks.check_source(whole_image)
    return [
        source_result,
        checks.check_source_classifier(model, source_result["severity"], harmonise),
        check_probe("border", "With the centre of each image masked, the label"),
        check_probe("outside", "With the lungs' bounding box masked, the label"),
        check_probe("thumbnail", "From an 8 × 8 thumbnail, the label", Severity.WARNING),
        checks.check_metadata(whole_image),
        checks.check_permutation(model),
    ]


def _has_seen_labels(prepared: PreparedDataset, extractor: Pipeline) -> bool:
    """Return whether a store's features may have been fitted on these labels, by a model or by pretraining."""
    if hasattr(extractor, "digest"):
        return True
    row_count = int(mark_pretraining_rows(prepared, [extractor]).is_pretraining.sum())
    if row_count:
        log.info(
            format_message(
                "The store's features were pretrained on {} of the input, or on their patients, so the checks use "
                "perceptual hashes instead.",
                format_count(row_count, "image"),
            )
        )
    return row_count > 0
