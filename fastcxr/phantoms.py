"""Synthetic chest images for the demo and for tests. They exercise the software and have no clinical validity."""

import csv
import math
from functools import lru_cache
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import StrPath

# The minima and maxima of an opacity's centre and radii: (x, y, x radius, y radius).
_OPACITY_BOUNDS = (0.42, -0.05, 0.14, 0.14), (0.56, 0.35, 0.24, 0.24)
_TEXTURED_OPACITY_BOUNDS = (0.31, -0.2, 0.14, 0.18), (0.45, 0.2, 0.24, 0.31)  # a texture needs more lung area


def draw_phantom(
    patient: int = 0,
    film: int = 0,  # released name
    opacity: float = 0.0,
    size: int = 400,
    *,
    textured: bool = False,
) -> NDArray[np.uint8]:
    """Draw a synthetic frontal chest image with body, lungs, ribs, spine, heart and noise.

    Parameters
    ----------
    patient : int
        The random seed for the anatomy and the positions of any opacities.
    film : int
        The random seed for the position, exposure and noise of one image of that patient.
    opacity : float
        The intensity of the opacities in the lungs: 0 for none, 1 for clearly visible.
    size : int
        The side length in pixels.
    textured : bool
        Draw the opacities as a fine texture that leaves the mean brightness unchanged, instead of as bright regions.

    Returns
    -------
    uint8 ndarray of shape (size, size)

    Examples
    --------
    >>> import fastcxr
    >>> fastcxr.draw_phantom(patient=7, opacity=0.5).shape
    (400, 400)
    """
    anatomy_rng = np.random.default_rng([0, patient])
    exposure_rng = np.random.default_rng([1, patient, film])
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x = axis[None, :] + 0.025 * math.sin(2.4 * film) + exposure_rng.normal(0, 0.008)
    y = axis[:, None] + 0.025 * math.cos(2.4 * film) + exposure_rng.normal(0, 0.008)
    x = x * anatomy_rng.uniform(0.95, 1.08)
    y = y * anatomy_rng.uniform(0.95, 1.08)

    def draw_ellipse(cx: float, cy: float, rx: float, ry: float, edge_width: float) -> NDArray[np.float32]:
        """Return a soft-edged ellipse with centre (`cx`, `cy`) and radii (`rx`, `ry`)."""
        return np.clip(0.5 + (1 - np.sqrt(((x - cx) / rx) ** 2 + ((y - cy) / ry) ** 2)) / edge_width, 0, 1)

    def draw_texture(grid_size: int) -> NDArray[np.float32]:
        """Return Gaussian noise on a `grid_size` × `grid_size` grid, upsampled to the image size."""
        noise = anatomy_rng.standard_normal((grid_size, grid_size), dtype=np.float32)
        weights = _compute_cubic_weights(grid_size, size)
        return weights @ noise @ weights.T

    torso = draw_ellipse(0, 0.3, 0.88, 1.25, 0.12)
    shoulders = draw_ellipse(0, -0.6, 1.1, 0.28, 0.4)
    neck = draw_ellipse(0, -1, 0.25, 0.5, 0.4)
    body = np.maximum.reduce([torso, shoulders, neck])

    diaphragm_y = anatomy_rng.uniform(0.85, 1)
    diaphragm = np.maximum(
        draw_ellipse(-0.38, diaphragm_y - 0.06, 0.5, 0.42, 0.1), draw_ellipse(0.42, diaphragm_y, 0.5, 0.42, 0.1)
    )
    heart = draw_ellipse(0.12, 0.3, anatomy_rng.uniform(0.26, 0.36), 0.3, 0.15)
    lungs = draw_ellipse(-0.39, 0.05, 0.3, 0.72, 0.25) + draw_ellipse(0.39, 0.05, 0.3, 0.72, 0.25)
    lungs *= 1 - diaphragm
    lungs *= 1 - 0.85 * heart

    rib_curvature = anatomy_rng.uniform(0.6, 1.2)
    rib_frequency = anatomy_rng.uniform(34, 44)
    rib_phase = (y - rib_curvature * (np.abs(x) - 0.3) ** 2) * rib_frequency + anatomy_rng.uniform(0, 6)
    ribs = np.clip(2 * np.sin(rib_phase), 0, 1) * draw_ellipse(0, 0, 0.76, 0.85, 0.15)
    spine = draw_ellipse(0, 0, 0.08, 3, 0.6) * (1 + 0.15 * np.sin(55 * y))
    image = (
        0.06
        + body * (0.58 + 0.02 * draw_texture(8) + 0.028 * draw_texture(24))
        + 0.14 * spine
        + lungs * (0.015 * draw_texture(48) - 0.42)
        + 0.07 * ribs
    )

    opacities = np.zeros_like(lungs)
    for x_sign in (-1, 1, anatomy_rng.choice([-1, 1])):
        cx, cy, rx, ry = anatomy_rng.uniform(*(_TEXTURED_OPACITY_BOUNDS if textured else _OPACITY_BOUNDS)).tolist()
        opacities += draw_ellipse(x_sign * cx, cy, rx, ry, 1.2)
    pattern = 0.16 * np.tanh(2 * draw_texture(56)) if textured else 0.3 + 0.05 * draw_texture(40)
    image += opacity * lungs * np.minimum(opacities, 1) * pattern
    image = np.clip(image, 0, 1) ** exposure_rng.uniform(0.85, 1.15)
    image += 0.006 * exposure_rng.standard_normal((size, size), dtype=np.float32)
    return np.rint(255 * np.clip(image, 0, 1)).astype(np.uint8)


@lru_cache(maxsize=16)
def _compute_cubic_weights(input_length: int, output_length: int) -> NDArray[np.float32]:
    """Return the resampling matrix of Keys's cubic kernel with a = -0.75 and replicated borders."""
    coordinates = (np.arange(output_length)[:, None] + 0.5) * input_length / output_length - 0.5
    tap_indices = np.floor(coordinates).astype(int) + np.arange(-1, 3)
    distances = np.abs(tap_indices - coordinates)
    inner_weights = (1.25 * distances - 2.25) * distances**2 + 1
    outer_weights = -0.75 * (distances - 1) * (distances - 2) ** 2
    tap_weights = np.where(distances <= 1, inner_weights, outer_weights)
    weights = np.zeros((output_length, input_length), np.float32)
    np.add.at(weights, (np.arange(output_length)[:, None], tap_indices.clip(0, input_length - 1)), tap_weights)
    return weights


def _has_large_heart(patient: int) -> bool:
    """Return whether the heart width of `patient`, the fourth anatomy value of `draw_phantom`, is in the top 40%."""
    return bool(np.random.default_rng([0, patient]).random(4)[3] > 0.6)


def write_phantom_study(
    folder: StrPath,  # released name
    patients: int = 80,
    size: int = 400,
    seed: int = 0,
    *,
    textured: bool = False,
) -> Path:
    """Write one or two synthetic images per patient, and their manifest.

    Half of the patients have opacities. A second table, findings.csv, has two findings, a severity and a split for the
    same images.

    Parameters
    ----------
    folder : str or path-like
        The output directory, which is created if necessary.
    patients : int
        The number of patients.
    size, textured
        As for `draw_phantom`.
    seed : int
        The random seed. With equal `patients`, different seeds give different patients.

    Returns
    -------
    Path
        The path of manifest.csv.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> manifest.name
    'manifest.csv'
    """
    from fastcxr.io.output import attribute_write_errors
    from fastcxr.io.urls import reject_url

    reject_url(folder)
    directory = Path(folder)
    rng = np.random.default_rng(seed)
    manifest_rows: list[tuple[object, ...]] = [("path", "label", "patient", "source")]
    finding_rows: list[tuple[object, ...]] = [("path", "label", "patient", "severity", "split", "sex", "age")]
    for patient in range(seed * patients, (seed + 1) * patients):
        patient_id = f"phantom-{patient:03}"
        label, opacity = ("opacity", rng.uniform(0.45, 1)) if patient % 2 else ("clear", 0.0)
        has_finding = {"opacity": opacity > 0, "large heart": _has_large_heart(patient)}
        findings = "|".join(name for name, is_present in has_finding.items() if is_present) or "No Finding"
        severity = round(10 * opacity)
        split = "test" if patient % 8 > 5 else "train"
        sex = "FM"[patient // 2 % 2]
        age = 20 + 37 * patient % 70

        (directory / label).mkdir(parents=True, exist_ok=True)
        for image_index in range(rng.integers(1, 3)):
            relative_path = f"{label}/phantom_{patient:03}_{image_index}.png"
            image = draw_phantom(patient, image_index, opacity, size, textured=textured)
            with attribute_write_errors(directory / relative_path):
                (directory / relative_path).write_bytes(imagecodecs.png_encode(image, level=1))
            manifest_rows.append((relative_path, label, patient_id, "synthetic"))
            finding_rows.append((relative_path, findings, patient_id, severity, split, sex, age))

    for file_name, rows in {"manifest.csv": manifest_rows, "findings.csv": finding_rows}.items():
        path = directory / file_name
        with attribute_write_errors(path), open(path, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    return directory / "manifest.csv"
