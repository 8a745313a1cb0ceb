"""Compares recipes or parameter values on the same folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import Message
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Verdict
from fastcxr._utils.summary import Summary, SummaryRepr, format_verdict_field
from fastcxr._utils.text_table import Table, format_estimate, format_metric_name
from fastcxr._utils.typing import Floats
from fastcxr._utils.validation import validate_choice, validate_int
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.exceptions import ParameterError
from fastcxr.metrics.bootstrap import METRIC_RANGES
from fastcxr.metrics.statistical_tests import compare_on_folds, compute_chi_square_test
from fastcxr.recipes.recipe import Grid, Recipe, expand_parameter_grid, format_candidate_name
from fastcxr.tasks.selection import LabelMap, LabelNames, create_task
from fastcxr.workflows.data.default_recipe import validate_default_recipe
from fastcxr.workflows.data.overlap import validate_extractor_overlap
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset, split_recipe
from fastcxr.workflows.data.pretraining import mark_pretraining_rows, record_exclusion
from fastcxr.workflows.evaluation.baselines import score_baselines, select_probes
from fastcxr.workflows.evaluation.held_out import HeldOutPredictions, cross_validate
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.result import Evaluation, build_provenance
from fastcxr.workflows.evaluation.splits import build_fold_split, get_min_patients
from fastcxr.workflows.evaluation.verdict import serialize_verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_IDEAL_VALUES = {"mae": 0, "mae_of_mean": 0, "brier": 0, "calibration_slope": 1}  # other metrics are maximised


@dataclass(frozen=True, repr=False)
class Comparison(SummaryRepr):
    """The result of `compare`: an `Evaluation` per method in `results`, and the tests in `statistics`.

    `fold_scores` has shape (folds, methods).
    """

    metric: str
    results: dict[str, Evaluation]
    fold_scores: Floats
    statistics: dict[str, Any]

    @property
    def best(self) -> str:
        means = self.fold_scores.mean(axis=0)
        ideal = _IDEAL_VALUES.get(self.metric)
        losses = -means if ideal is None else np.abs(means - ideal)
        return list(self.results)[int(losses.argmin())]

    @property
    def verdict(self) -> Verdict:
        names = list(self.results)
        best_index = names.index(self.best)
        outperformed = [
            names[pair["second"] if pair["first"] == best_index else pair["first"]]
            for pair in self.statistics["pairs"]
            if pair["p_corrected_holm"] < 0.05 and best_index in (pair["first"], pair["second"])
        ]
        if outperformed:
            significance = f"significantly better than {', '.join(outperformed)}"
        else:
            significance = "but is not significantly better than any other method"
        severity, message = self.results[self.best].verdict
        return severity, f"{self.best} has the best mean {self.metric}, {significance}. {message}"

    def _get_means(self) -> dict[str, dict[str, Any]]:
        return dict(zip(self.results, self.statistics["means"], strict=True))

    def _build_summary(self) -> Summary:
        best = self.results[self.best]
        fields = {"Data": best.study.format_counts(), "Design": best.split.design, **format_verdict_field(self.verdict)}
        rows = [[name, format_estimate(mean)] for name, mean in self._get_means().items()]
        header = ["method", f"mean {format_metric_name(self.metric)} (95% interval)"]
        return Summary("Comparison", fields, Table("", header, rows))

    def plot(self) -> "Figure":
        """Plot each method's mean over the folds, with its interval.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.metrics.plots import plot_intervals

        return plot_intervals(self._get_means(), format_metric_name(self.metric))

    def to_dict(self) -> dict[str, Any]:
        """Return the results and their provenance as JSON values.

        Returns
        -------
        dict
        """
        names, first = list(self.results), next(iter(self.results.values()))
        pairs = [pair | {key: names[pair[key]] for key in ("first", "second")} for pair in self.statistics["pairs"]]
        return {
            "verdict": serialize_verdict(self.verdict),
            "metric": self.metric,
            "fold_scores": dict(zip(names, self.fold_scores.T.tolist(), strict=True)),
            "mixed_model": self.statistics
            | {"means": dict(zip(names, self.statistics["means"], strict=True)), "pairs": pairs},
            "methods": {
                name: result.to_dict() | {"chi_square": compute_chi_square_test(result.confusion_matrix)}
                for name, result in self.results.items()
            },
            **build_provenance(first.study, first.seed, design=first.split.design),
        }


def name_default_recipe(recipe: Recipe, dataset: Dataset, vary: Grid | None) -> dict[str, Recipe]:
    """Return the `recipes` argument of `compare` for a `recipe` that the user did not name."""
    return {recipe.with_inputs(dataset).get_name(vary or ()): recipe}


def compare(
    data: DatasetLike,
    recipes: Sequence[str] | Mapping[str, Pipeline | Recipe] | None = None,
    *,
    vary: Grid | None = None,
    metric: str | None = None,
    positive: LabelNames = None,
    findings: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    folds: int = 10,
    seed: int = 0,
    answer_unsure: bool = False,
    baselines: bool = True,
    skip_unreadable: bool = False,
) -> Comparison:
    """Cross-validate methods on the same patient folds, and test their differences.

    Images and patients on which any method's features were pretrained are tested with no method.

    Parameters
    ----------
    recipes : names for `make_recipe`, or {name: pipeline}, optional
        The default is the recipe that `evaluate` would use.
    vary : dict of lists, optional
        A parameter grid for every recipe, as in {"penalty": [1, 10]}. Each combination is a method.
    metric : str, optional
        Any metric of `evaluate`. By default auc or, for a score, spearman.
    data, positive, findings, score_column, map_labels, folds, seed, answer_unsure, baselines, skip_unreadable
        As for `evaluate`.

    Returns
    -------
    Comparison
        An `Evaluation` for each method in `results`, the tests in `statistics`, the `best` and a `verdict`.

    Notes
    -----
    Departures from the references: the p-values of all pairs are also adjusted by Holm's rule.

    References
    ----------
    .. [1] Nadeau C, Bengio Y. Inference for the generalization error. Mach Learn 2003;52:239-281.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> list(fastcxr.compare(manifest, ["aligned", "hog-dcv"], folds=3, baselines=False).results)
    ['aligned', 'hog-dcv']
    """
    rows = InputRows.from_dataset(ensure_dataset(data))
    task = create_task(positive, map_labels, None, findings, score_column)
    metric = validate_choice(metric or task.ranking_metric, "metric", task.metrics)
    folds = validate_int(folds, "folds", min_value=2)
    if recipes is None:
        recipes = name_default_recipe(Recipe.from_spec(None, seed), rows.dataset, vary)
    named_recipes = (
        recipes if isinstance(recipes, Mapping) else {name: name for name in np.atleast_1d(recipes).tolist()}
    )
    grid_points = expand_parameter_grid(
        {name: Recipe.from_spec(recipe, seed).with_inputs(rows.dataset) for name, recipe in named_recipes.items()},
        vary,
        task.adapt_recipe,
    )
    methods = {
        format_candidate_name(name, parameters): split_recipe(recipe, rows) for name, parameters, recipe in grid_points
    }
    methods = {_redact_method_name(name, index): steps for index, (name, steps) in enumerate(methods.items())}
    if len(methods) < 2:
        raise ParameterError(
            f"A comparison needs two methods, got {len(methods)}. Pass two {format_parameter('recipes')} values, or "
            f"{format_parameter('vary', {'classifier': ['ridge', 'svm']})}."
        )
    min_patients, purpose = get_min_patients(folds), f"comparing in {folds} folds"
    probes = select_probes(rows.dataset) if baselines else {}
    first_steps = next(iter(methods.values()))
    prepared = prepare_dataset(
        rows,
        task,
        *first_steps,
        min_patients=min_patients,
        purpose=purpose,
        probes=probes,
        skip_unreadable=skip_unreadable,
    )
    validate_default_recipe(grid_points[0][2], prepared, answer_unsure)
    prepared = mark_pretraining_rows(prepared, [extractor for extractor, _ in methods.values()])
    unchecked, split = validate_extractor_overlap(prepared), build_fold_split(prepared, folds, seed)
    prepared = record_exclusion(prepared)
    baseline_scores = score_baselines(prepared, split.folds, seed) if baselines else {}
    results: dict[str, Evaluation] = {}
    for name, steps in methods.items():
        prepared = prepared.with_features(steps[0])
        held_out, _ = cross_validate(prepared, [steps], split, seed, answer_unsure)
        held_out = replace(held_out, prepared=prepared.drop_features())
        performance = compute_performance(held_out)
        results[name] = Evaluation(held_out, performance, baselines=baseline_scores, unchecked=unchecked)
    scores = np.array([_score_folds(result.held_out, metric) for result in results.values()]).T
    scores = scores[~np.isnan(scores).any(axis=1)]
    return Comparison(metric, results, scores, compare_on_folds(scores, METRIC_RANGES[metric]))


def _redact_method_name(name: Message, index: int) -> Message:
    """Return `name`, with "method <index + 1>" as its public version if it contains a path."""
    return name if name.public == name else Message(name, f"method {index + 1}")


def _score_folds(held_out: HeldOutPredictions, metric: str) -> Floats:
    folds, scores = held_out.split.folds, []
    for fold in range(folds.max() + 1):
        metrics, _ = held_out.score_rows(np.flatnonzero(folds == fold), resamples=0)
        scores.append(metrics[metric]["value"])
    return np.array(scores, dtype=np.float64)
