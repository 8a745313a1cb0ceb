"""Estimates the odds ratios of clinical columns for a binary outcome."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import Message, format_message, log, mark_public
from fastcxr._utils.typing import Flags
from fastcxr._utils.validation import validate_names
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import build_public_value_check
from fastcxr.exceptions import InputError
from fastcxr.model_selection.folds import encode_groups
from fastcxr.preprocessing.clinical import Clinical
from fastcxr.tables.units import infer_column_unit
from fastcxr.workflows.data.prepared_dataset import PreparedDataset


class ClinicalFactors(BaseEstimator):
    """Logistic regression of an outcome on clinical columns, by statsmodels. Rows with a missing value are excluded.

    Parameters
    ----------
    columns : sequence of str, optional
        The columns to use. By default, all.

    Attributes
    ----------
    table_ : DataFrame
        odds_ratio, low, high (95 %) and p, per unit of a numeric column or against the most frequent category.
        Standard errors are clustered by patient, so that repeated images do not narrow the intervals.
    n_rows_, n_patients_ : int
        The numbers of rows and patients that were used.

    Returns
    -------
    ClinicalFactors
        From `fit`. The result is its `table_`.

    Examples
    --------
    >>> import fastcxr
    >>> import pandas as pd
    >>> table = pd.DataFrame({"age": [30, 40, 50, 60, 70, 80]})
    >>> factors = fastcxr.ClinicalFactors().fit(table, [0, 0, 1, 0, 1, 1])
    >>> bool(factors.table_.loc["age", "odds_ratio"] > 1)
    True
    """

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self.columns = columns

    def fit(self, X: pd.DataFrame, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the logistic regression, and set `table_`.

        Parameters
        ----------
        X : DataFrame
            Contains `columns`.
        y : array-like of shape (n_samples,)
            The binary outcome.
        groups : array-like of shape (n_samples,), optional
            The patient of each row.

        Returns
        -------
        self
        """
        from statsmodels.discrete.discrete_model import Logit

        outcome = np.asarray(y)
        if set(outcome.tolist()) != {0, 1}:
            raise InputError("`y` must be binary (0 and 1, or False and True) and contain both values.")
        encoder = Clinical(self.columns).fit(X)
        is_complete = np.all(
            [~np.isnan(encoder.read_column(X, column)).all(axis=1) for column in encoder.encodings_], axis=0
        )
        X, outcome = X[is_complete], outcome[is_complete].astype(float)
        patients = encode_groups(np.arange(len(X)) if groups is None else np.asarray(groups)[is_complete])
        design = {"intercept": np.ones(len(X))}
        for column, encoding in encoder.fit(X).encodings_.items():
            values, categories = encoder.read_column(X, column), encoding.get("categories")
            unit = encoding.get("unit")
            if categories is None:
                names = [column if unit == infer_column_unit(column) else f"{column} ({unit})"]
            else:  # the first category is the reference level
                names = [f"{column}: {category} against {categories[0]}" for category in categories[1:]]
                values = values[:, 1:]
            design |= dict(zip(names, values.T, strict=True))
        self.n_rows_, self.n_patients_ = len(X), len(set(patients))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                fitted = Logit(outcome, pd.DataFrame(design)).fit(
                    disp=False, cov_type="cluster", cov_kwds={"groups": patients}, use_t=True
                )
                odds_ratios = np.exp(np.c_[fitted.params, fitted.conf_int()][1:])
        except (Warning, ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"The logistic model cannot be fitted on the {len(X):,} complete rows: a column is constant, is "
                "collinear with another, or separates the classes completely. Remove it, or merge its rare categories."
            ) from error
        self.table_ = pd.DataFrame(odds_ratios, list(design)[1:], ["odds_ratio", "low", "high"]).assign(
            p=fitted.pvalues
        )
        return self


def compute_odds_ratios(
    prepared: PreparedDataset, head: Pipeline, is_training: Flags | None = None
) -> dict[str, Any] | None:
    """Return the odds ratios of the clinical columns of `head` for the positive class.

    They are fitted on the rows in `is_training` if there is a held-out test set, and on all rows if it is None.
    """
    columns = validate_names(getattr(head[-1], "clinical", None) or (), "clinical")
    if not (columns and prepared.task.positive):
        return None
    is_positive = prepared.y_true == prepared.task.positive_index
    rows = np.arange(len(is_positive)) if is_training is None else np.flatnonzero(is_training)
    covariates = prepared.dataset.select_columns(columns).iloc[rows]
    try:
        model = ClinicalFactors().fit(covariates, is_positive[rows], prepared.groups[rows])
    except InputError as error:
        log.warning(format_message("Odds ratios were not computed: {}", error))
        return None
    terms = model.table_.to_dict("index")
    terms = dict(zip(_redact_term_names(prepared.dataset, columns, list(map(str, terms))), terms.values(), strict=True))
    return {
        "images": model.n_rows_,
        "patients": model.n_patients_,
        "training_only": is_training is not None,
        "terms": terms,
    }


def _redact_term_names(dataset: Dataset, columns: Sequence[str], terms: list[str]) -> list[Message]:
    """Return the names of `terms`. For a column with a value that may be an identifier, the public name is a number."""
    labels = list(map(mark_public, terms))
    for name in columns:
        column = dataset.table.find_column(name) or dataset.roles[name]
        if all(map(build_public_value_check(dataset.table, column, dataset.roles), set(dataset.table.columns[column]))):
            continue
        for index, term in enumerate(terms):
            if term.startswith(f"{name}: "):
                labels[index] = Message(term, f"{name}: term {index + 1}")
    return labels
