"""Estimates how many of a patient's first images are needed to predict an outcome."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.summary import Summary, SummaryRepr, format_verdict_field
from fastcxr._utils.text_table import Table as TextTable
from fastcxr._utils.text_table import format_estimate
from fastcxr._utils.typing import Floats, Indices
from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.base import limit_blas_threads
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.labels import encode_patients
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.exceptions import InputError, ParameterError, TableError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.parameters import serialize_parameters
from fastcxr.features.registry import make_features
from fastcxr.metrics.bootstrap import compute_auc_by_class
from fastcxr.model_selection.folds import assign_folds, count_groups_per_class, predict_out_of_fold
from fastcxr.models.recurrent import GRU
from fastcxr.models.sequences import SparseSignature
from fastcxr.recipes.recipe import Recipe
from fastcxr.recipes.stores import load_store_extractor
from fastcxr.store.migration import migrate_settings
from fastcxr.tables.column_parsers import infer_time_unit, read_times
from fastcxr.tables.dates import contains_dates
from fastcxr.tables.table import Table
from fastcxr.tables.units import Quantity, convert_quantity
from fastcxr.tables.values import find_missing_values, is_missing_number
from fastcxr.tasks.base import Task
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.tasks.encoders.label_map import is_mapped
from fastcxr.tasks.selection import LabelMap, create_task
from fastcxr.workflows.data.overlap import validate_extractor_overlap
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, join_steps, prepare_dataset
from fastcxr.workflows.data.pretraining import mark_pretraining_rows, record_exclusion, validate_remaining_rows
from fastcxr.workflows.evaluation.result import build_provenance
from fastcxr.workflows.evaluation.verdict import serialize_verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TIME_COLUMNS = ("offset", "admission offset", "date", "study date", "day", "time", "follow up")
_MODELS = {"lasso": SparseSignature(), "elastic-net": SparseSignature(l1_ratio=0.5), "gru": GRU()}
_MIN_PATIENTS = 3  # per outcome
_PREFERRED_MIN_PATIENTS = 8
_DEFAULT_MAX_IMAGES = 4
_MAX_OUTCOME_DELAY = 3650  # days from the last image to the first outcome; more implies different time origins


@dataclass(frozen=True, repr=False)
class Monitoring(SummaryRepr):
    """The result of `monitor`. `by_films[k - 1]` has the AUC and the selected features for the first k images."""

    study: PreparedDataset
    seed: int
    patients: dict[str, int]  # by outcome
    by_films: list[dict[str, Any]]  # released name
    target: float
    settings: dict[str, Any]
    before_outcome: bool  # whether all images are known to precede the outcome

    @property
    def least_films(self) -> int | None:  # released name
        """The minimum number of images whose AUC reaches `target`, or None."""
        return next((row["films"] for row in self.by_films if row["auc"]["value"] >= self.target), None)

    @property
    def verdict(self) -> Verdict:
        if self.least_films is None:
            return Severity.WARNING, f"No image count up to {len(self.by_films)} reaches an AUC of {self.target:g}."
        auc = self.by_films[self.least_films - 1]["auc"]
        summary = f"The minimum number of images that reaches an AUC of {self.target:g} is {self.least_films}"
        if not self.before_outcome:
            return Severity.WARNING, (
                f"{summary}. Some images may have been taken after the outcome; see {format_parameter('outcome_time')}."
            )
        if auc["low"] >= self.target:
            return Severity.OK, f"{summary}, and the lower confidence bound also reaches it."
        return (
            Severity.WARNING,
            f"{summary}, but the lower confidence bound is {auc['low']:.2f}. Add patients to narrow the interval.",
        )

    def _build_summary(self) -> Summary:
        patients = ", ".join(f"{count:,} {outcome}" for outcome, count in self.patients.items())
        rows = [[row["films"], format_estimate(row["auc"])] for row in self.by_films]
        fields = {"Patients": patients, **format_verdict_field(self.verdict)}
        return Summary("Monitoring", fields, TextTable("", ["images", "AUC (95% interval)"], rows))

    def plot(self) -> "Figure":
        """Plot the AUC against the number of images per patient.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.metrics.plots import plot_auc_by_image_count

        return plot_auc_by_image_count(self.by_films, self.target)

    def to_dict(self) -> dict[str, Any]:
        """Return the results and their provenance as JSON values.

        Returns
        -------
        dict
        """
        return {
            "verdict": serialize_verdict(self.verdict),
            **{name: getattr(self, name) for name in ("target", "least_films", "patients", "by_films")},
            **build_provenance(self.study, self.seed, settings=self.settings),
        }


def monitor(
    data: DatasetLike,
    *,
    positive: str | Sequence[str],
    map_labels: LabelMap = None,
    outcome: str | None = None,
    features: str | ImageTransformer = "radiomics",
    model: str | BaseEstimator | None = None,
    time: str | None = None,
    outcome_time: str | None = None,
    date_format: str | None = None,
    max_films: int | None = None,
    target: float = 0.8,
    folds: int = 10,
    seed: int = 0,
    **settings: object,
) -> Monitoring:
    """Cross-validate an outcome model on each patient's first k images, for each k. All k use the same patients.

    Parameters
    ----------
    data : Dataset, or any input of `load_dataset`
        The images, with a patient, a time and an outcome for each.
    positive : str or sequence of str
        The outcome value to predict. A patient is positive if any row is. If only later rows are positive, the
        first positive image and all later ones are excluded.
    map_labels : dict, optional
        As for `evaluate`.
    outcome : str, optional
        The outcome column; by default, the label. An empty value means unknown.
    features : str or image transformer
        Must have no learned parameters.
    model : {"lasso", "elastic-net", "gru"} or classifier, optional
        Takes one row per patient. By default, "lasso".
    time : str, optional
        The column that orders the images, in days or as dates. By default, offset or date.
    outcome_time : str, optional
        The column of outcome times. Images from that time on are excluded, as are positive patients without a time.
        Numbers without a unit are in the unit of `time`, unless the column name states another.
    date_format : str, optional
        As for `strptime`, for dates that are ambiguous.
    max_films : int, optional
        The maximum k. By default, the largest image count, up to 4, that 8 patients of each outcome have.
    target : float
        The AUC to reach.
    folds, seed
        The fold count is limited to the patient count of the rarer outcome.
    **settings
        Parameters of the features and the model, as for `make_recipe`.

    Returns
    -------
    Monitoring
        The AUC for each image count in `by_films`, and the minimum count that reaches `target` in `least_films`.

    Examples
    --------
    >>> import fastcxr
    >>> data = fastcxr.load_dataset(fastcxr.write_phantom_study("phantoms", patients=16, size=128))
    >>> table = data.rows.assign(path=data.paths, offset=range(len(data)))
    >>> fastcxr.monitor(table, positive="opacity", features="lbp", max_films=1, folds=3).by_films[0]["films"]
    1
    """
    dataset, target = ensure_dataset(data), validate_positive_float(target, "target", max_value=1)
    if not hasattr(features, "fit"):  # a store supplies the default parameters
        stored = migrate_settings(dataset.stored[0].description) if dataset.stored else {}
        features = make_features(features, stored.get("features")).set_params(read_options=stored.get("reading"))
    if not hasattr(model, "fit"):
        model = clone(_MODELS[validate_choice(model or "lasso", "model", _MODELS)]).set_params(random_state=seed)
    recipe = Recipe.from_spec(Pipeline([("features", features), ("model", model)])).with_parameters(**settings)
    steps = recipe.build()
    extractor, head = load_store_extractor(dataset.stored and dataset.stored[0]) or steps[:1], steps[1:]
    if not all(feature.is_fitted for feature in extractor[0].get_extractors()):
        raise ParameterError(
            f"{format_parameter('features')} must have no learned parameters for monitoring. Use radiomics, lbp or hog."
        )

    task = create_task(positive, map_labels)
    sequences, outcomes, before_outcome = _build_patient_sequences(
        dataset, outcome, task, time, outcome_time, date_format
    )
    cohort, n_images = _select_cohort(sequences, outcomes, max_films)
    subset = dataset.take(row for sequence, _ in cohort for row in sequence[:n_images])
    labels = ["yes" if is_positive else "no" for _, is_positive in cohort for _ in range(n_images)]
    table = subset.table.with_columns({"fastcxr_outcome": labels})
    rows = InputRows.from_dataset(replace(subset, table=table, roles=subset.roles | {"label": "fastcxr_outcome"}))
    prepared = prepare_dataset(rows, create_task("yes"), extractor, min_patients=_MIN_PATIENTS, purpose="monitoring")
    validate_extractor_overlap(prepared)
    prepared = mark_pretraining_rows(prepared, [extractor])
    validate_remaining_rows(prepared, np.ones(len(labels), dtype=bool), _MIN_PATIENTS)
    prepared = record_exclusion(prepared)

    sequence_features = np.asarray(prepared.features.matrix).reshape(len(cohort), n_images, -1)
    y_true, groups = prepared.y_true[::n_images], prepared.groups[::n_images]
    is_tested = ~prepared.is_pretraining.reshape(len(cohort), n_images).any(axis=1)
    y_test, test_groups = y_true[is_tested], np.unique(groups[is_tested], return_inverse=True)[1]
    n_folds = min(validate_int(folds, "folds", min_value=3), count_groups_per_class(y_test, test_groups).min())
    fold_indices = np.full(len(cohort), -1)
    fold_indices[is_tested] = assign_folds(y_test, test_groups, n_folds, seed)
    feature_names = extractor[-1].get_feature_names_out()
    results = []
    for image_count in range(1, n_images + 1):
        X = sequence_features[:, :image_count].reshape(len(cohort), -1)
        estimator = clone(head[0])
        if "n_films" in estimator.get_params():
            estimator.set_params(n_films=image_count)
        with limit_blas_threads(1):
            probabilities = predict_out_of_fold(
                estimator, X, y_true, groups, fold_indices, lambda fitted, X_test: fitted.predict_proba(X_test)
            )
        auc = compute_auc_by_class(y_test, probabilities[is_tested], test_groups, fold_indices[is_tested], 1, seed)[0]
        terms = _fit_signature_terms(estimator, X, y_true, feature_names)
        results.append({"films": image_count, "auc": auc, "signature": terms})
    patient_counts = {"with the outcome": int(y_true.sum()), "without": int((y_true == 0).sum())}
    parameters = serialize_parameters(join_steps(extractor, head))
    return Monitoring(prepared, seed, patient_counts, results, target, parameters, before_outcome)


def _fit_signature_terms(
    model: BaseEstimator, X: NDArray[np.floating], y_true: Indices, feature_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Fit a `SparseSignature` on all patients, and return its terms by decreasing weight. Other models have none."""
    if not isinstance(model, SparseSignature):
        return []
    model.fit(X, y_true)
    image_indices, feature_indices = np.divmod(model.selected_, len(feature_names))
    terms: list[dict[str, Any]] = [
        {"film": int(image_index) + 1, "feature": feature_names[feature_index], "weight": weight}
        for image_index, feature_index, weight in zip(image_indices, feature_indices, model.coef_.tolist(), strict=True)
    ]
    return sorted(terms, key=lambda term: -abs(term["weight"]))


def _build_patient_sequences(
    dataset: Dataset,
    outcome: str | None,
    task: Task,
    time: str | None,
    outcome_time: str | None,
    date_format: str | None,
) -> tuple[list[list[int]], list[bool], bool]:
    """Return the usable rows, in time order, and the outcome of each patient whose outcome is known.

    The third value is whether all these rows are known to precede the outcome.
    """
    table = dataset.table
    if "patient" not in dataset.roles:
        raise InputError(f"Monitoring requires a patient column. Specify it with {format_parameter('patient_column')}.")
    time = table.require_column(time) if time else next(filter(None, map(table.find_column, _TIME_COLUMNS)), None)
    if time is None:
        raise InputError(
            "Monitoring requires a column that orders the images, such as offset or date. Specify it with "
            f"{format_parameter('time')}."
        )
    column = table.require_column(outcome or dataset.roles.get("label", "label"))
    missing_values = {
        value for value in find_missing_values(table.columns[column]) if not is_mapped(value, task.encoder.label_map)
    }
    known_rows = [row for row, value in enumerate(table.columns[column]) if value not in missing_values]
    if not known_rows:
        raise TableError(
            f"Column {column!r} is empty in every row. Set {format_parameter('outcome')} to the outcome column."
        )
    labelled = replace(dataset.take(known_rows), roles=dataset.roles | {"label": column})
    encoder, y_true = task.encoder.encode(labelled)
    counts = format_cohort_counts(encoder.count_source_labels(labelled, y_true), encoder.count_cohorts(y_true))
    log.info(format_message("Outcomes by image: {}.", mark_public(counts)))
    row_outcomes = {
        row: class_index == encoder.positive_index
        for row, class_index in zip(known_rows, y_true, strict=True)
        if class_index >= 0
    }
    days = read_times(table, time, date_format, infer_time_unit(time, outcome_time or ""))
    outcome_days = np.full(len(days), np.nan)
    if outcome_time:
        outcome_days = _read_outcome_times(table, table.require_column(outcome_time), time, days, date_format)
    rows_by_patient = defaultdict(list)
    for row, patient in enumerate(encode_patients(dataset)):
        rows_by_patient[patient].append(row)
    sequences, outcomes, late_count, undated_count = [], [], 0, 0
    for rows in filter(lambda rows: any(row in row_outcomes for row in rows), rows_by_patient.values()):
        is_positive = any(row_outcomes.get(row) for row in rows)
        cutoff = np.fmin.reduce([np.inf, *outcome_days[rows]])
        if is_positive and not all(row_outcomes.get(row, True) for row in rows):  # negative rows, then positive rows
            first_positive_day = np.fmin.reduce([np.inf, *(days[row] for row in rows if row_outcomes.get(row))])
            negative_days = [
                days[row] for row in rows if not row_outcomes.get(row, True) and days[row] < first_positive_day
            ]
            cutoff = (
                min(cutoff, first_positive_day)
                if cutoff < np.inf
                else np.nextafter(max(negative_days, default=-np.inf), np.inf)
            )
        late_count += int((days[rows] >= cutoff).sum())
        if is_positive and cutoff == np.inf:
            undated_count += 1
            cutoff = -np.inf if outcome_time else cutoff
        usable_rows = [row for row in rows if days[row] < cutoff]
        sequences.append(sorted(usable_rows, key=lambda row: (days[row], dataset.names[row])))
        outcomes.append(is_positive)
    log.info(
        format_message(
            "Excluded {} with an unknown outcome, {} with no {}, and {:,} taken at or after the outcome.",
            format_count(len(rows_by_patient) - len(sequences), "patient"),
            format_count(int(np.isnan(days).sum()), "image"),
            mark_public(time),
            late_count,
        )
    )
    undated_patients = format_count(undated_count, "patient")
    if undated_count and outcome_time:
        log.warning(
            format_message(
                "Excluded {} with the outcome but no {}: their images may postdate the outcome.",
                mark_public(undated_patients),
                mark_public(repr(outcome_time)),
            )
        )
    elif undated_count:
        log.warning(
            format_message(
                "The outcome time is unknown for {}, so their images may postdate the outcome.",
                mark_public(undated_patients),
            )
        )
    return sequences, outcomes, bool(outcome_time or not undated_count)


def _read_outcome_times(table: Table, column: str, time: str, days: Floats, date_format: str | None) -> Floats:
    """Return the outcome time of each row, from `column`, in the unit and origin of the image times `days`."""
    if all(map(is_missing_number, table.columns[column])):
        raise TableError(
            f"Column {column!r} is empty in every row. Set {format_parameter('outcome_time')} to a column of times."
        )
    hint = (
        "Use the same unit and origin in both, or select another column of image times with "
        f"{format_parameter('time')}."
    )
    value_types = ["dates" if contains_dates(table.columns[name]) else "numbers" for name in (column, time)]
    if value_types[0] != value_types[1]:
        raise TableError(
            f"Column {column!r} contains {value_types[0]}, but column {time!r} contains {value_types[1]}. {hint}"
        )
    outcome_unit = infer_time_unit(column, time)
    outcome_times, image_times = read_times(table, column, date_format, outcome_unit), days[~np.isnan(days)]
    if value_types[0] == "numbers":
        time_unit = infer_time_unit(time, column)
        outcome_times = np.array(
            [convert_quantity(Quantity(value, outcome_unit), time_unit) for value in outcome_times], dtype=np.float64
        )
    if len(image_times) and np.nanmin(outcome_times) - image_times.max() > max(
        _MAX_OUTCOME_DELAY, 10 * np.ptp(image_times)
    ):
        raise TableError(
            f"Every time in {column!r} exceeds those in {time!r} by more than {_MAX_OUTCOME_DELAY:,}. {hint}"
        )
    # An image with a date but no time of day may follow an outcome at any hour of that day.
    return np.floor(outcome_times) if (image_times % 1 == 0).all() else outcome_times


def _select_cohort(
    sequences: list[list[int]], outcomes: list[bool], image_count: int | None
) -> tuple[list[tuple[list[int], bool]], int]:
    """Return the rows and outcome of each patient with at least `image_count` images, and that count or its default."""

    def select_patients(min_images: int) -> list[tuple[list[int], bool]]:
        return [(rows, outcome) for rows, outcome in zip(sequences, outcomes, strict=True) if len(rows) >= min_images]

    def count_minority_patients(min_images: int) -> int:
        selected_outcomes = [outcome for _, outcome in select_patients(min_images)]
        return min(selected_outcomes.count(False), selected_outcomes.count(True))

    if image_count is None:
        feasible_counts = (
            count
            for min_patients in (_PREFERRED_MIN_PATIENTS, _MIN_PATIENTS)
            for count in range(_DEFAULT_MAX_IMAGES, 1, -1)
            if count_minority_patients(count) >= min_patients
        )
        image_count = next(feasible_counts, 1)
    minority_count = count_minority_patients(validate_int(image_count, "max_films"))
    if minority_count < _MIN_PATIENTS:
        raise InputError(
            f"Monitoring requires {_MIN_PATIENTS} patients of each outcome with "
            f"{format_count(image_count, 'usable image')}, but one outcome has {minority_count}. "
            f"Add patients, or lower {format_parameter('max_films')}."
        )
    cohort = select_patients(image_count)
    log.info(
        format_message(
            "Using the {} of {:,} with at least {}.",
            format_count(len(cohort), "patient"),
            len(sequences),
            format_count(image_count, "image"),
        )
    )
    return cohort, image_count
