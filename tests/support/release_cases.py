"""Marks the expensive cases of a parametrized test, which only the CI stage `release` runs."""

import pytest


def mark_release(*values):
    return pytest.param(*values, marks=pytest.mark.release)
