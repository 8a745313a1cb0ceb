"""Radiomics filter banks and Gaussian blur. Kernel sizes and borders match OpenCV's, which saved models depend on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np

from fastcxr.kernels.internal import correlate

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Image = NDArray[np.float32]

_LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])


def apply_filter(image: Image, name: str) -> Image:
    """Apply the filter `name` to `image`.

    "original" is the identity, "log-SIGMA" the scale-normalised Laplacian of Gaussian, and "gabor-WAVELENGTH-DEGREES"
    the magnitude of a one-octave Gabor quadrature pair.
    """
    if name == "original":
        return image
    filter_type, scale, *angle = name.split("-")
    if filter_type == "log":
        blurred = apply_gaussian_blur(image, float(scale), "reflect")
        return correlate(np.pad(blurred, 1, "reflect"), _LAPLACIAN * float(scale) ** 2)
    return _compute_gabor_magnitude(image, float(scale), np.radians(float(angle[0])))


def apply_gaussian_blur(image: Image, sigma: float, border: Literal["edge", "reflect"] = "edge") -> Image:
    """Blur `image` with a Gaussian kernel truncated at 4 `sigma`. `border` is the mode for `np.pad`."""
    radius = round(8 * sigma + 1) // 2
    window = _make_gaussian_window(sigma, radius)
    return correlate(correlate(np.pad(image, radius, border), window[None]), window[:, None])


def _make_gaussian_window(sigma: float, radius: int) -> NDArray[np.float64]:
    window = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return window / window.sum()


def _compute_gabor_magnitude(image: Image, wavelength: float, theta: float) -> Image:
    # An isotropic Gabor filter is a product of two complex 1-D filters. It is applied as four real separable filters,
    # and the response to the local mean is subtracted.
    sigma = 0.56 * wavelength
    radius = round(3 * sigma)
    offsets = np.arange(-radius, radius + 1)
    window = _make_gaussian_window(sigma, radius)
    x_kernel, y_kernel = (
        window * np.exp(2j * np.pi * offsets * component / wavelength) for component in (np.cos(theta), np.sin(theta))
    )
    padded = np.pad(image, radius, "reflect")
    real, imaginary, mean = (correlate(padded, taps[None]) for taps in (x_kernel.real, x_kernel.imag, window))
    y_real, y_imaginary = y_kernel.real[:, None], y_kernel.imag[:, None]
    even = correlate(real, y_real) - correlate(imaginary, y_imaginary)
    even -= np.float32((x_kernel.sum() * y_kernel.sum()).real) * correlate(mean, window[:, None])
    odd = correlate(real, y_imaginary) + correlate(imaginary, y_real)
    return np.sqrt(even * even + odd * odd)
