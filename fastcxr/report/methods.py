"""Generates the methods section of a report from the steps and parameters of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from inspect import signature

from sklearn.base import BaseEstimator

from fastcxr import __version__
from fastcxr._utils.messages import format_count, format_list
from fastcxr._utils.registration import METHOD_DESCRIPTIONS, MethodDescription
from fastcxr.base import get_steps
from fastcxr.datasets.public_values import format_parameter_value
from fastcxr.features.base import ImageTransformer
from fastcxr.features.parameters import to_json_value
from fastcxr.metrics.bootstrap import RESAMPLE_COUNT
from fastcxr.models.builtin_estimators import import_builtin_estimators
from fastcxr.models.calibrator import Calibrator
from fastcxr.report.file_summary import format_calibration
from fastcxr.report.page import Prose
from fastcxr.report.references import REFERENCES
from fastcxr.report.sites import format_sites
from fastcxr.report.tables import format_pretraining, format_withheld
from fastcxr.report.task_presenters import get_presenter
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.workflows.evaluation.baselines import DESCRIPTIONS, MAX_BASELINE_IMAGES
from fastcxr.workflows.evaluation.result import Evaluation

_OMITTED_PARAMETERS = {
    "size",
    "align",
    "n_jobs",
    "device",
    "scheduler",
    "random_state",
    "weights",
    "blocks",
    "positive",
}


class MethodsBuilder:
    """Builds the methods section, and numbers the references in order of first citation."""

    def __init__(self) -> None:
        self.cited_keys: list[str] = []

    def add_citation(self, *keys: str) -> str:
        """Record the references `keys`, and return their citation marker, such as " [1, 3]"."""
        self.cited_keys += [key for key in keys if key not in self.cited_keys]
        return f" [{', '.join(map(str, sorted(self.cited_keys.index(key) + 1 for key in keys)))}]" if keys else ""

    def build_section(self, *paragraphs: Sequence[str]) -> Prose:
        texts = [" ".join(filter(None, sentences)) for sentences in paragraphs]
        return Prose("Methods", texts, [REFERENCES.get(key, key) for key in self.cited_keys])

    def build_evaluation_section(self, result: Evaluation) -> Prose:
        return self.build_section(
            [*self.format_data(result), *self.format_model(result)], self.format_statistics(result)
        )

    def build_comparison_section(self, results: dict[str, Evaluation]) -> Prose:
        first_result = next(iter(results.values()))
        data_sentences = self.format_data(first_result)
        models = [[f"Method “{name}”.", *self.format_model(result)] for name, result in results.items()]
        statistics_sentences = self.format_statistics(first_result)
        test_sentence = (
            "Methods were compared by the corrected resampled t-test"
            f"{self.add_citation('corrected test')}, with Holm's rule."
        )
        mixed_model_sentence = (
            "A mixed model with the fold as a random effect gave the unadjusted and Tukey's p-values."
        )
        return self.build_section(data_sentences, *models, [*statistics_sentences, test_sentence, mixed_model_sentence])

    def format_data(self, result: Evaluation) -> list[str]:
        summary = result.study.build_summary()
        patients = f" of {format_count(summary['patients'], 'patient')}" if summary["grouped_by_patient"] else ""
        sentences = [
            f"{format_count(summary['images'], 'image')}{patients} were analysed with fastcxr {__version__}.",
            get_presenter(result.study.task).format_objective(),
            f"The classes were {format_cohort_counts(summary['labels'], summary['images_per_class'])}."
            if summary["labels"]
            else "",
            result.split.methods_sentence,
            format_pretraining(result),
            _format_pretraining_folds(result),
            format_sites(result),
            _format_separation(result),
        ]
        if withheld := format_withheld(result):
            sentences.append(withheld)
        elif unsure_count := int(result.study.is_unsure[result.test_rows].sum()):
            sentences.append(
                f"The scores include {format_count(unsure_count, 'image')} that may not show an upright frontal chest."
            )
        return sentences

    def format_model(self, result: Evaluation) -> list[str]:
        features, *reducers = get_steps(result.extractor) if len(result.extractor) == 1 else list(result.extractor)
        final_step, task = result.head[-1], result.study.task
        steps = [*reducers, *get_steps(result.head)]
        sentences = [
            f"The features of each image were {format_list(map(self._format_extractor, features.get_transformers()))}."
        ]
        if features.get_read_options() != type(features.get_read_options())():
            sentences.append(
                f"Images were read with {_format_parameters(features.get_runtime_parameter('read_options'))}."
            )
        sentences += [
            f"They were passed to {', then '.join(map(self._format_step, steps))}.",
            result.approximation,
        ]
        if result.chosen:
            sentences.append(_format_tuning(result))
        if isinstance(final_step, Calibrator):
            citation = self.add_citation("platt") if task.encoder.probability_columns else ""
            samples = "validation images" if task.has_validation_set else "inner folds of the training set"
            if result.pretraining and not task.has_validation_set:
                samples += ", excluding any patients on which the features were pretrained if enough others remained"
            sentences.append(f"The model's output was calibrated{citation} on {samples}.")
        if calibration := result.calibration:
            sentences.append(
                f"It was then recalibrated on {format_calibration(calibration)}, none of which is in the test set."
            )
        if clinical := getattr(final_step, "clinical", ()):
            sentences.append(
                f"The calibration also used the covariates {format_list(clinical)}. Missing numbers were imputed with "
                "the training median."
            )
        if result.factors:
            fitted_rows = "complete training rows" if result.factors["training_only"] else "complete rows"
            sentences.append(f"Odds ratios are from a logistic model of the {fitted_rows}, clustered by patient.")
        fitting_sentence = "" if result.is_pretrained else "Every learned step was fitted on the training set alone."
        return [*sentences, get_presenter(task).format_decision_method(result.head), fitting_sentence]

    def format_statistics(self, result: Evaluation) -> list[str]:
        has_several_folds = result.folds.max() > 0
        unit = "patients" if "patient" in result.study.dataset.roles else "images"
        variance_clause = ", and twice the variance to allow for shared training sets" if has_several_folds else ""
        sentences = [
            get_presenter(result.study.task).format_metric_method(has_several_folds),
            f"95% intervals are from a Bayesian bootstrap{self.add_citation('bootstrap')} over {unit}, with up to "
            f"{RESAMPLE_COUNT:,} resamples{variance_clause}.",
        ]
        if result.baselines:
            sample = (
                f", on a sample of at most {MAX_BASELINE_IMAGES:,} images"
                if len(result.folds) > MAX_BASELINE_IMAGES
                else ""
            )
            baseline_inputs = format_list(DESCRIPTIONS[name] for name in result.baselines)
            sentences.append(
                f"To detect shortcuts{self.add_citation('border')}, ridge models were given {baseline_inputs}{sample}."
            )
            if result.has_test_set:
                sentences.append("These baselines were cross-validated within the test set.")
            if result.training_baselines:
                sentences.append("They were also cross-validated within the training set.")
        return sentences

    def _format_extractor(self, features: ImageTransformer) -> str:
        shape = getattr(features.get_extractors()[0], "shape", None) if hasattr(features, "size") else ()
        details = f" at {shape[0]} × {shape[1]} pixels" if shape else ""
        if shape is None:
            details = " at its original size"
        phrase = self._format_step(features)
        if any(finder for extractor in features.get_extractors() for finder in extractor.lung_weights):
            relation = "aligned to" if features.align else "within"
            details += f", {relation} the lungs (outlined by a regression cascade, trained in part on ChestX-ray14"
            details += f"{self.add_citation('nih')})"
        return f"{phrase},{details}" if details else phrase

    def _format_step(self, step: BaseEstimator) -> str:
        """Format `step` as a phrase with its non-default parameters and its citations."""
        estimator_type, parameters = type(step), step.get_params(deep=False)
        description = _get_description(estimator_type)
        phrase, keys = getattr(step, "_description_template", None) or description.template, description.references
        defaults = {name: parameter.default for name, parameter in signature(estimator_type).parameters.items()}
        non_default_parameters = {
            name: value
            for name, value in parameters.items()
            if name not in {*_OMITTED_PARAMETERS, "read_options", "estimator", "parameters"}
            if f"{{{name}}}" not in phrase
            if to_json_value(value) != to_json_value(defaults.get(name))
        }
        text = phrase.format(**{name: _format_value(value) for name, value in parameters.items()})
        return (f"{text} ({_format_parameters(non_default_parameters)})" if non_default_parameters else text).replace(
            ") (", ", "
        ) + self.add_citation(*keys)


def _get_description(estimator_type: type) -> MethodDescription:
    """Return the registered description of `estimator_type`, or else its class name."""
    import_builtin_estimators()
    if estimator_type in METHOD_DESCRIPTIONS:
        return METHOD_DESCRIPTIONS[estimator_type]
    is_sklearn_class = estimator_type.__module__.startswith("sklearn.")
    return MethodDescription(estimator_type.__name__, ("scikit-learn",) if is_sklearn_class else ())


def _format_pretraining_folds(result: Evaluation) -> str:
    """Return the sentence that states which folds train on the excluded pretraining images, or "" if none does."""
    is_pretraining = result.study.is_pretraining
    if result.has_test_set or not (is_pretraining & result.is_training_only).any():
        return ""
    is_held_out = result.split.held_out_folds[is_pretraining] >= 0
    source_clause = ", except the fold that tested their source" if is_held_out.any() else ""
    return f"The excluded images stayed in every training fold{source_clause}."


def _format_separation(result: Evaluation) -> str:
    if result.unchecked:
        return result.unchecked
    if result.distinct_patients:
        return "The training and test sets shared no image. Their patients were assumed to differ, whatever their IDs."
    if "patient" not in result.study.dataset.roles:
        return "Patient IDs were unavailable. No duplicate of a training image was tested."
    return "No training patient, and no duplicate of a training image, was tested."


def _format_tuning(result: Evaluation) -> str:
    candidates = "; ".join(
        f"{name.replace('_', ' ')} among {_format_value(list(values))}"
        for name, values in result.parameter_grid.items()
    )
    opening = f"Minimising the loss on inner folds selected the {candidates}"
    if len(result.chosen) == 1:
        return f"{opening}."
    counts = Counter(map(_format_parameters, result.chosen)).most_common()
    selections = "; ".join(f"{parameters} in {format_count(n, 'fold')}" for parameters, n in counts)
    return f"{opening}, in each training set: {selections}. The values above are the first fold's."


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return format_list(map(_format_value, value))
    return f"{value:g}" if isinstance(value, float) else format_parameter_value(to_json_value(value)).public


def _format_parameters(parameters: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} = {_format_value(value)}" for name, value in parameters.items())
