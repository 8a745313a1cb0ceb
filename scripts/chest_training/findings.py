"""Builds the shipped model `chest-findings` from a store of `chest` features.

The linear head is the network's own. It has seen the labels of the `train` rows, so its scores are optimistic
there: probabilities, thresholds and the shift reference come from the `validation` rows. Those are no random
sample of NIH, so they are weighted to the prevalences of its official training list.
"""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fastcxr
from chest_training.hashes import PRETRAINING_FILTER
from fastcxr.datasets.duplicates import pack_sign_bits
from fastcxr.features.pretraining import NIH_COLLECTION
from fastcxr.models.thresholds import fit_primary_threshold
from fastcxr.models.training_record import TrainingHashes, TrainingRecord, TrainingSite
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset, split_recipe
from fastcxr.workflows.data.shift_reference import build_dataset_reference

NOTICE = "The model chest-findings is research software, not a diagnosis. Do not use it for patient care."
NO_FINDING = "No Finding"
# RSNA's classes Normal and Lung Opacity omit all intermediate cases, so they would inflate the calibration slope.
RSNA_WEIGHT = 0.2
GAIN_DEVIATION = 0.15  # the prior standard deviation of a finding's slope factor around the mean of all findings
MIN_GAIN = 0.05
RAKING_ITERATIONS = 200
RESAMPLE_SIZE = 100_000  # thresholds are fitted on the validation rows, repeated in proportion to their weights


def read_prevalences(entry_table_path, training_list_path):
    """Return the fraction of NIH's official training list that has each finding, and that has "No Finding"."""
    entries = pd.read_csv(entry_table_path)
    training_names = pd.read_csv(training_list_path, header=None)[0]
    labels = entries.loc[entries["Image Index"].isin(training_names), "Finding Labels"]
    return labels.str.get_dummies("|").mean().to_dict()


def build_findings_model(store_path, prevalences, finding_aucs=None):
    """Return the model, for `fastcxr.save_model`.

    The store has the columns `split` and `origin`; its test rows are ignored. `finding_aucs` maps each finding to
    the held-out AUC to record, by default that of the validation rows.
    """
    dataset = fastcxr.load_dataset(store_path, where=PRETRAINING_FILTER, source_column="origin")
    rows, task = InputRows.from_dataset(dataset), create_task(findings="all")
    recipe = task.adapt_recipe(Recipe("chest").with_inputs(dataset))
    extractor, unfitted_head = split_recipe(recipe, rows)
    prepared = prepare_dataset(rows, task, extractor, unfitted_head)
    validate_store_weights(prepared)
    names = prepared.task.names
    if finding_aucs is not None and set(finding_aucs) != set(names):
        raise fastcxr.ParameterError(f"finding_aucs must have the keys {names}, got {sorted(finding_aucs)}.")

    is_training = np.array(prepared.dataset.table.columns["split"]) == "train"
    training = prepared.take(np.flatnonzero(is_training))
    validation = prepared.take(np.flatnonzero(~is_training & ~prepared.find_withheld(answer_unsure=False)))
    model, _ = training.fit(unfitted_head)  # for the calibrator's state; its classifiers are replaced
    set_network_head(model[-1], model[0].get_extractors()[0].network)

    X, y_true = np.asarray(validation.features.matrix), validation.y_true
    base_weights = np.where(np.array(validation.dataset.role("source")) == "rsna", RSNA_WEIGHT, 1.0)
    indicators = np.c_[y_true == 1, (y_true != 1).all(axis=1)]
    weights = rake_weights(base_weights, indicators, [prevalences[name] for name in (*names, NO_FINDING)])
    calibrate_findings(model[-1], X, y_true, weights, prepared.task.threshold_rule)

    validation_aucs = dict(zip(names, roc_auc_score(y_true, model[-1].decision_function(X), average=None), strict=True))
    recorded_aucs = {name: float((finding_aucs or validation_aucs)[name]) for name in names}
    for name, member in zip(names, model[-1].members_, strict=True):
        member.inner_auc_, member.has_signal_ = float(validation_aucs[name]), recorded_aucs[name] > 0.5
    model.training_ = build_record(training, validation, recorded_aucs)
    return model


def validate_store_weights(prepared):
    """Raise InputError if the store was extracted with other weights of the same name, as during development."""
    expected = prepared.features.extractor.transform(prepared.dataset.paths[:1])
    if np.linalg.norm(prepared.features.matrix[:1] - expected) > 1e-3 * np.linalg.norm(expected):
        raise fastcxr.InputError("The store's features differ from those of the packaged weights. Extract them again.")


def set_network_head(calibrator, network):
    """Replace each finding's classifier by the network's output of the same index. Both are in alphabetical order."""
    calibrator.estimator = LogisticRegression()
    for index, member in enumerate(calibrator.members_):
        member.estimator, member.estimator_ = LogisticRegression(), LogisticRegression()
        member.estimator_.coef_ = network.head_weight[[index]].astype(np.float64)
        member.estimator_.intercept_ = network.head_bias[[index]].astype(np.float64)
        member.estimator_.classes_, member.estimator_.n_features_in_ = member.classes_, network.channel_count
        member.slope_, member.intercepts_ = 1.0, np.zeros(2)


def rake_weights(base_weights, indicators, target_means):
    """Return weights that sum to 1 and give the columns of `indicators` their `target_means`."""
    weights = base_weights / base_weights.sum()
    for _ in range(RAKING_ITERATIONS):
        for indicator, target_mean in zip(indicators.T, target_means, strict=True):
            mean = weights[indicator].sum()
            weights = weights * np.where(indicator, target_mean / mean, (1 - target_mean) / (1 - mean))
    return weights


def fit_gains(log_odds, y_true, weights):
    """Return each column's slope factor and offset, by weighted logistic regression. The factors share a prior mean."""
    finding_count = y_true.shape[1]
    counts = (weights / np.square(weights).sum())[:, None]  # they sum to Kish's effective sample size
    means = weights @ log_odds
    centered = log_odds - means

    def compute_loss_and_gradient(parameters):
        gains, intercepts = np.split(parameters, 2)
        logits, deviations = gains * centered + intercepts, (gains - gains.mean()) / GAIN_DEVIATION
        errors = counts * (expit(logits) - y_true)
        loss = (counts * (np.logaddexp(0, logits) - y_true * logits)).sum() + deviations @ deviations / 2
        return loss, np.r_[(errors * centered).sum(axis=0) + deviations / GAIN_DEVIATION, errors.sum(axis=0)]

    initial = np.r_[np.ones(finding_count), logit(weights @ y_true)]
    bounds = [(MIN_GAIN, None)] * finding_count + [(None, None)] * finding_count
    solution = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12)
    gains, intercepts = np.split(solution.x, 2)
    return gains, intercepts - gains * means


def calibrate_findings(calibrator, X, y_true, weights, threshold_rule):
    """Refit the slopes, intercepts and thresholds of `calibrator` in place, on the weighted rows of `X`."""
    gains, offsets = fit_gains(calibrator.decision_function(X), y_true, weights)
    for member, gain, offset in zip(calibrator.members_, gains, offsets, strict=True):
        member.slope_, member.intercepts_ = float(gain * member.slope_), gain * member.intercepts_ + [0, offset]
    rows = np.repeat(np.arange(len(X)), np.rint(RESAMPLE_SIZE * weights).astype(int))
    probabilities, is_positive = calibrator.predict_proba(X)[rows], y_true[rows] == 1
    for index, member in enumerate(calibrator.members_):
        samples = probabilities[:, index], is_positive[:, index]
        member.set_positive_threshold(threshold_rule.fit_threshold(*samples))
        calibrator.primary_thresholds_[index] = fit_primary_threshold(*samples)


def build_record(training, validation, finding_aucs):
    """Return the training record. It has no hashes: all its images are among the features' pretraining images."""
    return TrainingRecord(
        manifest_sha256=None,
        image_count=len(training.y_true),
        patient_count=len(np.unique(training.patients)),
        is_grouped_by_patient=True,
        images_per_class=training.task.encoder.count_cohorts(training.y_true),
        label_counts=training.label_counts,
        unsure_count=int(training.is_unsure.sum()),
        skipped_count=0,
        **training.task.to_record(),
        hashes=TrainingHashes(
            fingerprints=np.empty(0, "S32"),
            sign_bits=pack_sign_bits(training.perceptual_hashes[:0]),
            patient_tags=np.empty(0, "S16"),
            key_names=[],
        ),
        site=TrainingSite([NIH_COLLECTION.name]),
        shift_reference=build_dataset_reference(validation, validation.features.matrix),
        validation_count=len(validation.y_true),
        finding_aucs=finding_aucs,
        notice=NOTICE,
        recipe="chest",
    )
