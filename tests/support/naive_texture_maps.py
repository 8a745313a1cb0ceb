"""Texture maps from their definitions in float64, one window at a time, and from pyradiomics' voxel mode."""

import numpy as np
import pytest


def compute_entropy(p):
    return -(p[p > 0] * np.log2(p[p > 0])).sum()


def compute_first_order(values, levels):
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    deviations, middle = values - values.mean(), values[(p10 <= values) & (values <= p90)]
    variance, p = values.var(), np.bincount(levels) / len(levels)
    return {
        "10Percentile": p10,
        "90Percentile": p90,
        "Energy": values @ values,
        "Entropy": compute_entropy(p),
        "InterquartileRange": p75 - p25,
        "Kurtosis": (deviations**4).mean() / variance**2 if np.ptp(values) else 0,
        "Maximum": values.max(),
        "MeanAbsoluteDeviation": np.abs(deviations).mean(),
        "Mean": values.mean(),
        "Median": median,
        "Minimum": values.min(),
        "Range": np.ptp(values),
        "RobustMeanAbsoluteDeviation": np.abs(middle - middle.mean()).mean() if len(middle) else np.nan,
        "RootMeanSquared": np.sqrt((values**2).mean()),
        "Skewness": (deviations**3).mean() / variance**1.5 if np.ptp(values) else 0,
        "TotalEnergy": values @ values,
        "Uniformity": p @ p,
        "Variance": variance,
    }


def compute_glcm_features(first, second, max_level):
    """Return the features of the pairs of levels (first, second), counted in both orders."""
    i, j = np.r_[first, second], np.r_[second, first]
    present, indices = np.unique(i, return_inverse=True)
    p = np.zeros((len(present), len(present)))
    np.add.at(p, (indices, np.searchsorted(present, j)), 1 / len(i))
    px, k, cluster = p.sum(axis=1), np.abs(i - j), i + j - 2 * i.mean()
    is_constant = len(present) == 1
    information = 0 if is_constant else max(0, 2 * compute_entropy(px) - compute_entropy(p))
    return {
        "Autocorrelation": (i * j).mean(),
        "ClusterProminence": (cluster**4).mean(),
        "ClusterShade": (cluster**3).mean(),
        "ClusterTendency": (cluster**2).mean(),
        "Contrast": (k**2).mean(),
        "Correlation": 1 if is_constant else ((i - i.mean()) * (j - i.mean())).mean() / i.var(),
        "DifferenceAverage": k.mean(),
        "DifferenceEntropy": compute_entropy(np.bincount(k) / len(k)),
        "DifferenceVariance": k.var(),
        "Id": (1 / (1 + k)).mean(),
        "Idm": (1 / (1 + k**2)).mean(),
        "Idmn": (1 / (1 + (k / max_level) ** 2)).mean(),
        "Idn": (1 / (1 + k / max_level)).mean(),
        "Imc1": 0 if is_constant else -information / compute_entropy(px),
        "Imc2": np.sqrt(1 - np.exp(-2 * information)),
        "InverseVariance": (1 / k[k > 0] ** 2).sum() / len(k),
        "JointAverage": i.mean(),
        "JointEnergy": (p**2).sum(),
        "JointEntropy": compute_entropy(p),
        "MCC": 0 if is_constant else np.linalg.svd(p / np.sqrt(np.outer(px, px)), compute_uv=False)[1],
        "MaximumProbability": p.max(),
        "SumAverage": 2 * i.mean(),
        "SumEntropy": compute_entropy(np.bincount(i + j) / len(i)),
        "SumSquares": i.var(),
    }


def compute_window_features(image, levels, pixel, radius, distances=(1,)):
    """Return the features of the window around `pixel`, by full name. `levels` is 0 outside the region."""
    box = tuple(slice(max(0, index - radius), index + radius + 1) for index in pixel)
    window = levels[box]
    first_order = compute_first_order(image[box][window > 0].astype(np.float64), window[window > 0])
    reach = max(distances)
    padded, by_direction = np.pad(window, reach), []
    for y, x in np.ndindex(2 * reach + 1, 2 * reach + 1):
        neighbours = padded[y : y + window.shape[0], x : x + window.shape[1]]
        is_pair = (window > 0) & (neighbours > 0)
        if (y, x) > (reach, reach) and max(abs(y - reach), abs(x - reach)) in distances and is_pair.any():
            by_direction.append(compute_glcm_features(window[is_pair], neighbours[is_pair], levels.max()))
    if not by_direction:
        by_direction = [dict.fromkeys(compute_glcm_features([1], [1], 1), np.nan)]
    glcm = {name: sum(features[name] for features in by_direction) / len(by_direction) for name in by_direction[0]}
    return {
        f"original_{family}_{name}": value
        for family, features in [("firstorder", first_order), ("glcm", glcm)]
        for name, value in features.items()
    }


def compute_pyradiomics_maps(image, mask=None, features=("firstorder", "glcm"), **settings):
    """Return the maps of pyradiomics' feature classes. `features` has families, or names such as "glcm_Contrast"."""
    radiomics = pytest.importorskip("radiomics")
    import SimpleITK

    radiomics.logger.setLevel("CRITICAL")
    mask = np.ones(image.shape) if mask is None else mask
    if image.dtype.kind in "ui":  # under NumPy 2, its last bin edge overflows a narrow integer type
        image = image.astype(np.int32)
    # Its first-order maps need three dimensions.
    pair = [SimpleITK.GetImageFromArray(array[None]) for array in (image, mask.astype(np.uint8))]
    maps = {}
    for family, _, name in (selector.partition("_") for selector in features):
        extractor = radiomics.getFeatureClasses()[family](*pair, voxelBased=True, force2D=True, **settings)
        if name:
            extractor.enableFeatureByName(name)
        with np.errstate(all="ignore"):
            results = extractor.execute()
        maps |= {f"original_{family}_{key}": SimpleITK.GetArrayFromImage(value)[0] for key, value in results.items()}
    return maps
