"""Statistical tests for comparing methods on the same folds, and for contingency tables."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from scipy.special import gammaln

from fastcxr._utils.typing import Floats
from fastcxr.exceptions import InputError


def compare_on_folds(scores: Floats, metric_range: tuple[float, float] = (-np.inf, np.inf)) -> dict[str, Any]:
    """Compare the columns of a (folds, methods) table of scores, and clip the intervals to `metric_range`.

    The mixed model is score = method + random fold + error, which a balanced table solves in closed form. Its tests
    take the folds as independent, which they are not; `p_corrected` allows for their shared training data (Nadeau
    and Bengio's variance), and `p_corrected_holm` also for the number of pairs.
    """
    from statsmodels.stats.multitest import multipletests  # slow to import

    n_folds, n_methods = scores.shape
    if n_folds < 2 or n_methods < 2:
        raise InputError(
            f"A comparison requires scores of at least 2 methods on 2 folds, got {n_methods} method(s) and "
            f"{n_folds} fold(s)."
        )
    min_value, max_value = metric_range
    max_difference = max_value - min_value
    means, fold_means = scores.mean(axis=0), scores.mean(axis=1)
    df = (n_folds - 1) * (n_methods - 1)
    residual = float(np.square(scores - means - fold_means[:, None] + scores.mean()).sum() / df)
    fold_variance = float(fold_means.var(ddof=1)) - residual / n_methods
    if fold_variance < 0:  # the REML estimate is then zero, and the variance between folds is residual
        fold_variance, residual = 0.0, float(scores.var(axis=0, ddof=1).mean())
    mean_error = np.sqrt((fold_variance + residual) / n_folds)
    pair_error = np.sqrt(2 * residual / n_folds)
    f = _compute_test_statistic(n_folds * means.var(ddof=1), residual)
    tukey_half_width = stats.studentized_range.ppf(0.95, n_methods, df) / np.sqrt(2) * pair_error
    pairs: list[dict[str, Any]] = []
    for first, second in combinations(range(n_methods), 2):
        differences = scores[:, first] - scores[:, second]
        difference = float(differences.mean())
        t = _compute_test_statistic(abs(difference), pair_error)
        t_corrected = _compute_test_statistic(
            abs(difference), np.sqrt((1 / n_folds + 1 / (n_folds - 1)) * differences.var(ddof=1))
        )
        pairs.append(
            {
                "first": first,
                "second": second,
                "difference": {
                    "value": difference,
                    "low": max(difference - tukey_half_width, -max_difference),
                    "high": min(difference + tukey_half_width, max_difference),
                },
                "p_unadjusted": float(2 * stats.t.sf(t, df)),
                "p_tukey": float(stats.studentized_range.sf(t * np.sqrt(2), n_methods, df)),
                "p_corrected": float(2 * stats.t.sf(t_corrected, n_folds - 1)),
            }
        )
    holm_p_values = multipletests([pair["p_corrected"] for pair in pairs], method="holm")[1]
    for pair, p_value in zip(pairs, holm_p_values.tolist(), strict=True):
        pair["p_corrected_holm"] = p_value
    half_width = float(stats.t.ppf(0.975, df) * mean_error)
    return {
        "means": [
            {"value": mean, "low": max(mean - half_width, min_value), "high": min(mean + half_width, max_value)}
            for mean in means.tolist()
        ],
        "fold_variance": fold_variance,
        "residual_variance": residual,
        "df": df,
        "p": float(stats.f.sf(f, n_methods - 1, df)),
        "pairs": pairs,
    }


def compute_chi_square_test(counts: ArrayLike | None) -> dict[str, Any] | None:
    """Return Pearson's chi-square test of independence for the confusion matrix `counts`."""
    if counts is None:
        return None
    table = np.asarray(counts)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return {"statistic": 0.0, "df": 0, "p": 1.0}
    result = stats.chi2_contingency(table, correction=False)
    return {"statistic": float(result.statistic), "df": int(result.dof), "p": float(result.pvalue)}


def compare_rates(hits: Sequence[int], totals: Sequence[int]) -> dict[str, Any]:
    """Test whether two or three groups have equal rates `hits / totals`, by one-way ANOVA and by an exact test."""
    is_nonempty = np.array(totals) > 0
    k, n = np.array(hits)[is_nonempty], np.array(totals)[is_nonempty]
    if len(n) < 2 or n.sum() == len(n):
        return {"f": None, "p_anova": None, "p_exact": None}
    f, p_anova = _compute_anova(k, n)
    return {"f": f, "p_anova": p_anova, "p_exact": _compute_exact_p_value(k, n)}


def _compute_anova(hits: NDArray[np.int64], totals: NDArray[np.int64]) -> tuple[float | None, float]:
    """Return the F statistic, or None if it is infinite, and the p-value of a one-way ANOVA on 0/1 outcomes."""
    rates = hits / totals
    if (rates == rates[0]).all():  # no variance between groups: SciPy can return NaN
        return 0.0, 1.0
    if np.isin(rates, (0, 1)).all():  # no variance within groups: SciPy warns
        return None, 0.0
    groups = [np.repeat([1.0, 0.0], [count, total - count]) for count, total in zip(hits, totals, strict=True)]
    result = stats.f_oneway(*groups)
    return float(result.statistic), float(result.pvalue)


def _compute_exact_p_value(hits: NDArray[np.int64], totals: NDArray[np.int64]) -> float:
    """Return the Fisher-Freeman-Halton p-value.

    It is the total probability of the tables with the observed margins that are no more probable than the observed one.
    """

    def compute_log_binomial(n: NDArray[np.int64], k: NDArray[np.int64]) -> Floats:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    log_observed = compute_log_binomial(totals, hits).sum()
    log_total = compute_log_binomial(totals.sum(), hits.sum())
    p_value = 0.0
    for leading_hits in product(*(range(n + 1) for n in totals[:-2])):
        remaining_hits = hits.sum() - sum(leading_hits)
        penultimate_hits = np.arange(max(0, remaining_hits - totals[-1]), min(remaining_hits, totals[-2]) + 1)
        log_counts = (
            compute_log_binomial(totals[:-2], np.array(leading_hits)).sum()
            + compute_log_binomial(totals[-2], penultimate_hits)
            + compute_log_binomial(totals[-1], remaining_hits - penultimate_hits)
        )
        p_value += np.exp(log_counts[log_counts <= log_observed + 1e-7] - log_total).sum()
    return min(1.0, float(p_value))


def _compute_test_statistic(effect: float, error: float) -> float:
    """Return `effect / error`: 0 for a negligible `effect`, else infinity if `error` is 0."""
    if effect < 1e-15:
        return 0.0
    return float(effect / error) if error > 0 else np.inf
