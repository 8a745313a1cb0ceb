"""Site harmonisation."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.messages import format_message, format_truncated_list, log
from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Floats
from fastcxr.base import Role
from fastcxr.exceptions import InputError
from fastcxr.linalg.samples import ModelInput, unpack_samples
from fastcxr.preprocessing.clinical import read_text_column
from fastcxr.tables.values import encode_categories, match_categories


@register_estimator(
    fitted_attributes=("sites_", "gains_", "offsets_"),
    description="ComBat harmonisation by {column}",
    references=("combat",),
)
class ComBat(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Harmonise each feature's mean and variance across sites, with empirical Bayes estimates (Johnson et al. 2007).

    Labels are not used, since new images have none, so class differences that are confounded with site are removed too.
    Samples from an unseen site, or one with fewer than two training samples, are returned unchanged.

    Parameters
    ----------
    column : str
        In a recipe, the column that holds the site. Otherwise, pass `sites` to `fit` and `transform`.

    Returns
    -------
    ndarray of shape (n_samples, n_features)
        From `transform`.

    Notes
    -----
    Departures from the references: no covariate is preserved: it never sees the labels, so that it can be applied to
    new images.

    References
    ----------
    .. [1] Johnson WE, Li C, Rabinovic A. Adjusting batch effects in microarray expression data using empirical Bayes
       methods. Biostatistics 2007;8:118-127.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> sites = ["north", "south"] * 20
    >>> fastcxr.ComBat().fit(X, sites=sites).transform(X, sites=sites).shape
    (40, 60)
    """

    role = Role.HARMONISER

    def __init__(self, column: str = "source") -> None:
        self.column = column

    def fit(self, X: ModelInput, y: object = None, sites: Iterable[object] | None = None) -> Self:
        """Estimate the mean and variance of each feature at each site.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : None
            Ignored.
        sites : array-like of shape (n_samples,), optional
            The site of each sample. In a recipe, it is read from `column`.

        Returns
        -------
        self
        """
        matrix, row_sites = self._validate_input(X, sites, reset=True)
        names, counts = np.unique(row_sites[row_sites != ""], return_counts=True)
        self.sites_ = names[counts >= 2]
        blocks = [matrix[row_sites == site] for site in self.sites_]
        self.gains_ = np.ones((len(blocks), matrix.shape[1]))
        self.offsets_ = np.zeros((len(blocks), matrix.shape[1]))
        if len(blocks) < 2:
            return self
        site_sizes = counts[counts >= 2, None]
        means, variances = (
            np.array([moment(block, axis=0, dtype=np.float64) for block in blocks]) for moment in (np.mean, np.var)
        )
        grand_mean = (site_sizes * means).sum(axis=0) / site_sizes.sum()
        pooled_std = np.sqrt((site_sizes * variances).sum(axis=0) / site_sizes.sum())
        is_varying = pooled_std > 1e-7 * np.abs(grand_mean)
        grand_mean, pooled_std = grand_mean[is_varying], pooled_std[is_varying]
        for site, count in enumerate(site_sizes.ravel().tolist() if is_varying.any() else ()):
            shift, variance = _estimate_site_effects(
                (means[site, is_varying] - grand_mean) / pooled_std, variances[site, is_varying] / pooled_std**2, count
            )
            self.gains_[site, is_varying] = 1 / np.sqrt(variance)
            self.offsets_[site, is_varying] = grand_mean - (grand_mean + shift * pooled_std) / np.sqrt(variance)
        return self

    def transform(self, X: ModelInput, sites: Iterable[object] | None = None) -> NDArray[Any]:
        """Return `X` without the site effects.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        sites : array-like of shape (n_samples,), optional
            The site of each sample. In a recipe, it is read from `column`.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        check_is_fitted(self)
        matrix, row_sites = self._validate_input(X, sites, reset=False)
        if unseen_sites := sorted(set(row_sites) - set(self.sites_)):
            log.warning(
                format_message(
                    "ComBat was not fitted on site {}, so its images are not harmonised.",
                    format_truncated_list(map(repr, unseen_sites)),
                )
            )
        matrix = matrix.copy()
        for site, gain, offset in zip(self.sites_, self.gains_, self.offsets_, strict=True):
            is_site = row_sites == site
            matrix[is_site] = matrix[is_site] * gain.astype(matrix.dtype) + offset.astype(matrix.dtype)
        return matrix

    def fit_transform(self, X: ModelInput, y: object = None, sites: Iterable[object] | None = None) -> NDArray[Any]:
        """Fit on `X`, and return it without the site effects.

        Parameters
        ----------
        X, y, sites
            As for `fit`.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        return self.fit(X, y, sites).transform(X, sites)

    def _validate_input(
        self, X: ModelInput, sites: Iterable[object] | None, reset: bool
    ) -> tuple[NDArray[Any], NDArray[np.object_]]:
        samples = unpack_samples(X)
        table = samples.table if sites is None else pd.DataFrame({self.column: list(sites)})
        if table is None:
            raise InputError(
                "ComBat requires each sample's site. Pass `sites`, or use `make_recipe(harmonise=COLUMN)`."
            )
        matrix = validate_data(self, samples.matrix, dtype=[np.float64, np.float32], reset=reset)
        check_consistent_length(matrix, table)
        values = read_text_column(table, self.column)
        site_by_value = encode_categories(values) if reset else match_categories(values, self.sites_)
        return matrix, np.array([site_by_value[value] for value in values], dtype=object)


def _estimate_site_effects(
    shifts: NDArray[np.float64], variances: NDArray[np.float64], n_samples: int
) -> tuple[Floats, Floats]:
    """Return the posterior means and variances of one site, under normal and inverse gamma priors over features."""
    sample_variances = variances * n_samples / (n_samples - 1)
    if len(shifts) < 2 or sample_variances.var() < 1e-12:
        return shifts, np.where(sample_variances > 0, sample_variances, 1)
    prior_mean, prior_variance = shifts.mean(), shifts.var(ddof=1)
    prior_shape = 2 + sample_variances.mean() ** 2 / sample_variances.var(ddof=1)
    prior_scale = sample_variances.mean() * (prior_shape - 1)
    variance = np.maximum(sample_variances, 1e-12)
    for _ in range(100):
        shift = (n_samples * prior_variance * shifts + variance * prior_mean) / (n_samples * prior_variance + variance)
        previous_variance = variance
        variance = (prior_scale + n_samples * (variances + (shifts - shift) ** 2) / 2) / (
            n_samples / 2 + prior_shape - 1
        )
        if np.abs(variance / previous_variance - 1).max() < 1e-6:
            break
    return shift, variance
