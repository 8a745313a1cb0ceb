"""The plot of a feature store."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fastcxr._utils.plotting import create_panels, get_colour, truncate_label
from fastcxr.exceptions import StoreError

_MAX_LABEL_COUNT = 6


def plot_principal_components(features: NDArray[np.float32], labels: Sequence[str], row_count: int) -> Figure:
    """Plot the first two principal components of the standardised `features`, a sample of `row_count` rows."""
    is_finite = np.isfinite(features).all(axis=1)
    if is_finite.sum() < 3:
        raise StoreError(f"A plot requires 3 rows with features, but the store has {is_finite.sum()}. Extract more.")
    centred = features[is_finite] - features[is_finite].mean(axis=0)
    deviations = centred.std(axis=0)
    centred /= np.where(deviations > 0, deviations, 1)
    eigenvalues, eigenvectors = np.linalg.eigh((centred @ centred.T).astype(np.float64))
    points = eigenvectors[:, :-3:-1] * np.sqrt(eigenvalues[:-3:-1].clip(0))

    names, indices, counts = np.unique(np.array(labels)[is_finite], return_inverse=True, return_counts=True)
    frequent_indices = np.argsort(-counts, kind="stable")[:_MAX_LABEL_COUNT]
    with create_panels(size=(4.8, 4.4)) as (figure, (axes,)):
        if (is_other := ~np.isin(indices, frequent_indices)).any():
            axes.scatter(points[is_other, 0], points[is_other, 1], s=12, color="lightgrey", linewidth=0, label="others")
        for rank, index in enumerate(frequent_indices):
            label = truncate_label(names[index] or "no label", 20)
            x, y = points[indices == index].T
            axes.scatter(x, y, s=12, color=get_colour(rank), linewidth=0, label=label)
        axes.set(
            title=f"{len(points):,} of {row_count:,} rows",
            xlabel="First principal component",
            ylabel="Second principal component",
        )
        figure.legend(loc="outside lower center", ncols=3)
    return figure
