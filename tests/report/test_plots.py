import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastcxr.report.plots import plot_reduced_spaces

pytestmark = pytest.mark.compatibility


def test_plot_reduced_spaces_does_not_use_label_as_coordinate(rng):
    """Both classes have the same values, so they must be drawn alike."""
    points, classes, is_test = np.repeat(rng.normal(size=40), 2)[:, None], np.arange(80) % 2, np.arange(80) >= 40
    for panel in plot_reduced_spaces([("DCV", points, classes, is_test)], ["a", "b"]).axes:
        first, second = panel.patches
        assert_array_equal(first.get_path().vertices, second.get_path().vertices)
        assert panel.get_ylabel() == "fraction of the class"
