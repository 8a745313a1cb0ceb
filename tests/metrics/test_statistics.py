import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fastcxr.metrics.statistical_tests import compare_on_folds, compare_rates, compute_chi_square_test

pytestmark = pytest.mark.compatibility


@pytest.fixture
def scores(rng):
    return 0.8 + rng.normal(0, 0.05, (10, 1)) + rng.normal(0, 0.02, (10, 3)) + [0, 0.01, 0.04]


@pytest.mark.filterwarnings("ignore")
def test_compare_on_folds_matches_statsmodels(scores):
    formula = pytest.importorskip("statsmodels.formula.api")
    anova = pytest.importorskip("statsmodels.stats.anova")
    table = pd.DataFrame(
        [(f, f"m{m}", 100 * v) for (f, m), v in np.ndenumerate(scores)], columns=["fold", "method", "y"]
    )
    expected, actual = formula.mixedlm("y ~ method", table, groups="fold").fit(), compare_on_folds(100 * scores)
    assert actual["residual_variance"] == pytest.approx(expected.scale, rel=1e-3)
    assert actual["fold_variance"] == pytest.approx(expected.cov_re.iloc[0, 0], rel=1e-3)
    assert actual["means"][0]["high"] - actual["means"][0]["value"] == pytest.approx(
        stats.t.ppf(0.975, 18) * expected.bse.iloc[0], rel=1e-3
    )
    assert actual["pairs"][1]["p_unadjusted"] == pytest.approx(2 * stats.t.sf(expected.tvalues.iloc[2], 18), rel=1e-2)
    assert actual["p"] == pytest.approx(
        anova.AnovaRM(table, "y", "fold", ["method"]).fit().anova_table["Pr > F"].iloc[0]
    )


@pytest.mark.filterwarnings("ignore")
def test_compare_on_folds_matches_statsmodels_with_zero_fold_variance(scores):
    formula = pytest.importorskip("statsmodels.formula.api")
    scores = 100 * (scores - 0.95 * scores.mean(axis=1, keepdims=True))
    table = pd.DataFrame([(f, f"m{m}", v) for (f, m), v in np.ndenumerate(scores)], columns=["fold", "method", "y"])
    expected, actual = (
        formula.mixedlm("y ~ method", table, groups="fold").fit(method="powell"),
        compare_on_folds(scores),
    )
    assert actual["fold_variance"] == pytest.approx(expected.cov_re.iloc[0, 0], abs=1e-3)
    assert actual["residual_variance"] == pytest.approx(expected.scale, rel=1e-3)
    assert actual["pairs"][1]["p_unadjusted"] == pytest.approx(2 * stats.t.sf(expected.tvalues.iloc[2], 18), rel=1e-2)


def test_compare_on_folds_applies_nadeau_bengio_and_holm_corrections(scores):
    multitest = pytest.importorskip("statsmodels.stats.multitest")
    pairs = compare_on_folds(scores)["pairs"]
    t = stats.ttest_rel(scores[:, 0], scores[:, 2]).statistic / np.sqrt(1 + 10 / 9)
    assert pairs[1]["p_corrected"] == pytest.approx(2 * stats.t.sf(abs(t), 9))
    expected = multitest.multipletests([pair["p_corrected"] for pair in pairs], method="holm")[1]
    assert [pair["p_corrected_holm"] for pair in pairs] == pytest.approx(expected)


def test_compare_on_folds_reproduces_published_cell_size_table(rng):
    """Check Gil et al.'s p-values and intervals, on scores constructed to have their means and standard error."""
    noise = rng.standard_normal((15, 4))
    noise = noise - noise.mean(axis=0) - noise.mean(axis=1, keepdims=True) + noise.mean()
    noise *= 0.03243 * np.sqrt(15 / 2 * 42 / np.square(noise).sum())
    noise += rng.normal(0, 0.2, (15, 1))  # the random fold effect
    pairs = compare_on_folds(noise + np.array([0.7651, 0.8032, 0.8346, 0.7910]))["pairs"]
    assert [pair["p_unadjusted"] for pair in pairs] == pytest.approx(
        [0.2473, 0.0379, 0.4285, 0.3374, 0.7105, 0.1861], abs=2e-3
    )
    assert pairs[1]["p_tukey"] == pytest.approx(0.156, abs=1e-3)
    assert pairs[1]["difference"]["high"] - pairs[1]["difference"]["value"] == pytest.approx(0.0867, abs=1e-4)


def test_compare_on_folds_returns_p_of_one_for_equal_scores():
    result = compare_on_folds(np.ones((5, 2)))
    assert (result["p"], result["pairs"][0]["p_tukey"], result["pairs"][0]["p_corrected"]) == (1, 1, 1)


def test_compare_rates_matches_published_anova_and_fisher_exact():
    result = compare_rates([16, 41, 15], [18, 44, 16])
    assert (result["f"], result["p_anova"]) == pytest.approx((0.18869, 0.82843), abs=1e-5)
    method = stats.MonteCarloMethod(n_resamples=20_000, rng=np.random.default_rng(0))
    assert result["p_exact"] == pytest.approx(
        stats.fisher_exact([[16, 41, 15], [2, 3, 1]], method=method).pvalue, abs=0.01
    )
    assert compare_rates([3, 0, 9], [10, 0, 11])["p_exact"] == pytest.approx(
        stats.fisher_exact([[3, 9], [7, 2]]).pvalue
    )
    assert compare_rates([3, 0, 0], [10, 0, 0])["p_anova"] is None


def test_compute_chi_square_test_equals_n_times_squared_mcc():
    assert compute_chi_square_test([[482, 22], [22, 520]])["statistic"] == pytest.approx(1046 * 0.91576**2, rel=1e-4)
    assert compute_chi_square_test([[5, 0], [7, 0]])["p"] == 1
