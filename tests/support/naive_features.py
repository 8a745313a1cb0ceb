"""Float64 definitions of the features that are computed natively: `AlignedFeatures` and the perceptual hash."""

import naive
import numpy as np

from fastcxr import kernels


def stretch_image(image):
    return (image - image.min()) / (np.ptp(image) or 1)


def compute_lbp_histograms(image, grid, points=8, radius=1, method="uniform", code_count=10):
    """Return the (rows, columns, codes) histograms. Ties depend on rounding, so the codes are the kernel's."""
    codes, counts = kernels.lbp(image, points, radius, method), np.zeros((*grid, code_count))
    y, x = np.indices(image.shape)
    np.add.at(counts, (y * grid[0] // image.shape[0], x * grid[1] // image.shape[1], codes), 1)
    return counts / counts.sum(axis=2, keepdims=True)


def fold_map(feature_map, mirrored_channels=slice(None)):
    """Return the means, then the halved absolute differences, of the left half of a map and its mirror image."""
    half_width = feature_map.shape[1] // 2
    left, right = feature_map[:, :half_width], feature_map[:, ::-1][:, :half_width, mirrored_channels]
    return np.concatenate([(left + right).ravel(), np.abs(left - right).ravel()]) / 2


def compute_aligned_features(view, lungs):
    pyramid, rounded_pyramid = [view.astype(np.float64)], [view]
    for level in range(1, 5):
        side = len(view) >> level
        pyramid.append(naive.resize_image(pyramid[-1], (side, side)))
        rounded_pyramid.append(kernels.resize(rounded_pyramid[-1], side))
    brightness = naive.resize_image(pyramid[3], (16, 16))
    lung_region = brightness[2:-2, 1:-1]
    gain = 1 / (lung_region.std() + 1e-3)

    blocks = []
    for image, (cell_count, bins) in zip(pyramid, [(8, 12), (8, 12), (16, 8)], strict=False):
        histograms = naive.compute_hog(image, (len(image) // cell_count,) * 2, (1, 1), bins, signed=True, norm="none")
        edges = np.sqrt(gain * histograms).reshape(cell_count, cell_count, bins).swapaxes(0, 1)
        blocks.append(fold_map(edges, (bins // 2 - 1 - np.arange(bins)) % bins))
    blocks += [fold_map(np.sqrt(compute_lbp_histograms(rounded_pyramid[level], (8, 8)))) for level in (1, 2)]
    for level in (1, 2, 3):
        band_pass = pyramid[level] - naive.resize_image(pyramid[level + 1], pyramid[level].shape)
        for part in (np.maximum(band_pass, 0), np.minimum(band_pass, 0)):
            blocks.append(fold_map(np.log(gain**2 * naive.resize_image(part**2, (8, 8)) + 1e-6)[..., None]))
    blocks.append(fold_map(gain * (brightness - lung_region.mean())[..., None]))

    outline = (lungs.outline - lungs.affine[:, 2]) @ np.linalg.inv(lungs.affine[:, :2]).T
    width, height = np.hypot(lungs.affine[0, :2], lungs.affine[1, :2] * lungs.pixel_aspect)
    return np.concatenate([*blocks, outline[:, ::2].ravel(), [np.log(width / height)]])


def compute_perceptual_hash(pixels, lungs):
    view = stretch_image(naive.resize_image(pixels, (400, 400)))
    affine = lungs.affine * (400 / np.array(pixels.shape[::-1]))[:, None]
    centres, frequencies = (np.arange(64) + 0.5) / 64, np.arange(24)
    blur = np.exp(-0.5 * (np.subtract.outer(np.arange(64), np.arange(64)) / 1.5) ** 2)
    blur[blur <= 1e-4] = 0
    blur /= blur.sum(axis=1, keepdims=True)
    basis = np.cos(np.pi * np.outer(frequencies, centres))
    taper = np.minimum(1, np.minimum(centres, 1 - centres) / 0.15)

    def compute_half(image, window, basis):
        residual = image - blur @ image @ blur.T
        high_pass = window * np.tanh(residual / (np.abs(residual).mean() + 1e-6))
        coefficients = (basis @ high_pass @ basis.T)[np.hypot.outer(frequencies, frequencies) >= 10]
        return coefficients / (np.linalg.norm(coefficients) + 1e-6)

    aligned = stretch_image(naive.warp_image(view, affine, (64, 64)))
    equal_norm_basis = basis * np.where(frequencies, 1, 0.5**0.5)[:, None]
    return np.concatenate(
        [
            compute_half(naive.resize_image(view, (64, 64)), 1, basis),
            compute_half(aligned, np.outer(taper, taper), equal_norm_basis),
        ]
    )
