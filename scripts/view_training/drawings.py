"""Procedural lateral chest views, abdominal views and axial CT slices, which are negative examples.

Lengths are in units of the lung height, with y = 0 at the apex. Real image detail is added to each drawing, so that the
network cannot recognise it by a lack of texture.
"""

import cv2
import numpy as np
from lung_training.augmentation import make_smooth_noise, stretch_contrast

from view_training.sources import Source

SIDE_LENGTH = 176


def make_grid(x_range, y_range, rng, distortion=0.012):
    """Return the x and y of each pixel, displaced by smooth noise."""
    x, y = np.meshgrid(*(np.linspace(*limits, SIDE_LENGTH, dtype=np.float32) for limits in (x_range, y_range)))
    return tuple(axis + distortion * make_smooth_noise(SIDE_LENGTH, 6, rng) for axis in (x, y))


def draw_step(distance, edge_width):
    """Return 1 where `distance` is positive and 0 where it is negative, with a linear edge."""
    return np.clip(0.5 + distance / edge_width, 0, 1)


def draw_band(distance, half_width, edge_width=0.012):
    return draw_step(half_width - np.abs(distance), edge_width)


def draw_ellipse(x, y, x_radius, y_radius, edge_width):
    return draw_step(1 - np.sqrt((x / x_radius) ** 2 + (y / y_radius) ** 2), edge_width)


def draw_spine(distance, y, half_width, period, rng):
    """Return a column of vertebral bodies with bright end plates and dark discs."""
    phase = np.abs((y / period + rng.random()) % 1 - 0.5)
    vertebrae = 0.4 + 0.6 * draw_step(0.4 - phase, 0.1) + rng.uniform(0, 0.7) * draw_band(phase - 0.35, 0.05, 0.1)
    return draw_band(distance, half_width, 0.02) * vertebrae


def sample_detail(source, x, y):
    """Return the high frequencies of `source` at (`x`, `y`), which run from 0 to 1 across its lungs' bounding box."""
    pixels = stretch_contrast(source.pixels)
    detail = (pixels - cv2.blur(pixels, (13, 13))).clip(-0.06, 0.06)
    (left, top), (width, height) = source.outline.min(axis=0).tolist(), np.ptp(source.outline, axis=0).tolist()
    return cv2.remap(detail, left + width * x, top + height * y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def make_boxed_source(image, box):
    """Return `image` with an outline that fills `box`, which is (left, top, right, bottom) in fractions of a side."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    ellipse = np.c_[0.25 + 0.25 * np.cos(angles), 0.5 + 0.5 * np.sin(angles)]
    unit_outline = np.r_[ellipse, ellipse + np.array([0.5, 0])]
    low, high = np.reshape(box, (2, 2)) * image.shape[::-1]
    return Source(np.rint(255 * stretch_contrast(image)).astype(np.uint8), low + unit_outline * (high - low))


def draw_lateral(source, rng):
    """Return a lateral chest view that faces left, with the lung texture of `source`."""
    uniform = rng.uniform
    depth = uniform(0.58, 1.05)
    half_width, top, bottom = depth / 2 + uniform(0.1, 0.34), -uniform(0.05, 0.3), uniform(1.03, 1.4)
    x, y = make_grid((-half_width, half_width), (top, bottom), rng)
    x = x + rng.normal(0, 0.09) * (y - 0.5)
    back = depth / 2 - uniform(0.15, 0.65) * (y - uniform(0.5, 0.7)) ** 2
    front = -depth / 2 + depth * uniform(0.4, 1) * np.maximum(uniform(0.55, 0.75) - y, 0) ** 2
    front = np.minimum(front, back - 0.2)
    position = (x - front) / (back - front)  # 0 at the sternum, and 1 at the posterior ribs

    skin_distance = np.minimum(x - front + uniform(0.04, 0.18), back + uniform(0.05, 0.18) - x)
    body = np.sqrt(np.clip(skin_distance / uniform(0.05, 0.3), 0, 1))
    arm_axis = y - uniform(0, 0.2) - uniform(0.1, 2.5) * (x - uniform(-0.1, 0.15))
    arm_extent = draw_step(uniform(0.1, 0.3) - x, 0.2) * draw_step(0.42 - y, 0.2)
    arms = draw_band(arm_axis, uniform(0.1, 0.3), uniform(0.03, 0.2)) * arm_extent * uniform(0, 1)
    breast = draw_ellipse(x + depth / 2 + 0.05, y - uniform(0.55, 0.8), uniform(0.05, 0.2), 0.2, 0.4) * uniform(0, 0.7)
    image = 0.7 * np.maximum.reduce([body, arms, breast]) + 0.1 * arms
    image += uniform(0, 0.12) * draw_band(arm_axis + rng.normal(0, 0.05), 0.04) * arm_extent

    dome_y, dome_position, curvature = uniform(0.68, 0.86), uniform(0.2, 0.5), uniform(0.25, 0.8)
    above_diaphragm = sum(
        draw_step(dome_y + offset + curvature * (position - dome_position - shift) ** 2 - y, uniform(0.015, 0.05)) / 2
        for offset, shift in rng.normal(0, [0.03, 0.07], (2, 2)).tolist()
    )
    wall_distance = np.minimum(x - front, back - x)
    lungs = draw_step(wall_distance, uniform(0.02, 0.12)) * above_diaphragm
    lungs *= draw_step(y - uniform(0.04, 0.25), uniform(0.1, 0.55))

    heart_position, heart_radius = uniform(0.22, 0.36), uniform(0.22, 0.38)
    heart_y = dome_y - uniform(0.05, 0.15)
    heart_x = position - heart_position + uniform(-0.2, 0.5) * (y - heart_y)
    heart = draw_ellipse(heart_x, y - heart_y, heart_radius, uniform(0.2, 0.3), uniform(0.1, 0.7))
    hilum_position, hilum_y = uniform(0.42, 0.56), uniform(0.35, 0.48)
    hilum = draw_ellipse(position - hilum_position, y - hilum_y, uniform(0.1, 0.22), uniform(0.1, 0.35), 1.2)
    arch_radius = np.hypot((position - 0.52) * depth, np.minimum(y - hilum_y, 0))
    aorta = draw_band(arch_radius - uniform(0.13, 0.22), 0.045, 0.04) * draw_step(uniform(0.4, 0.8) - y, 0.3)
    opacity = uniform(0.3, 0.85) * heart + uniform(0.1, 0.6) * hilum + uniform(0, 0.25) * aorta
    image -= uniform(0.3, 0.55) * lungs * (1 - opacity.clip(0, 0.95)) * (1 + rng.normal(0, 0.25) * (position - 0.5))
    trachea = draw_band(x - (front + back) / 2 - uniform(0, 0.25) * (y - 0.3), 0.022, 0.02)
    image -= uniform(0, 0.09) * trachea * draw_step(hilum_y - y, 0.1)

    spine_distance = x - back + uniform(0.13, 0.24)
    image += uniform(0.03, 0.14) * draw_spine(spine_distance, y, uniform(0.045, 0.065), uniform(0.075, 0.1), rng)
    image += uniform(0, 0.14) * draw_band(x - back + uniform(0, 0.06), uniform(0.015, 0.05), 0.03)
    image += uniform(0, 0.12) * draw_band(x - front + 0.015, 0.018) * draw_band(y - 0.42, 0.28, 0.1)
    for scapula_position in uniform(0.5, 0.85, 2).tolist():
        scapula = draw_band((position - scapula_position) * depth - rng.normal(0.1, 0.2) * (y - 0.2), 0.01)
        image += uniform(0, 0.08) * scapula * draw_step(uniform(0.3, 0.5) - y, 0.1)
    rib_y = y - uniform(0.15, 0.5) * np.abs(1 - position) ** uniform(0.6, 1.2)
    rib_gain = draw_step(wall_distance + 0.02, 0.03) * (0.25 + position.clip(0, 1)) * draw_step(1.05 - y, 0.3)
    for _ in range(2):
        rib_phase = (rib_y + rng.normal(0, 0.04) * position) * uniform(58, 68) + uniform(0, 7)
        image += uniform(0, 0.04) * rib_gain * np.clip(2 * np.sin(rib_phase), 0, 1)
    gas_y = y - dome_y - uniform(0.08, 0.25)
    image -= uniform(0, 0.25) * draw_ellipse(position - uniform(0.1, 0.6), gas_y, uniform(0.05, 0.2), 0.06, 0.6)

    # The ribs of one lung descend from its spine to its chest wall, as those of a lateral view do to the sternum.
    texture_x = uniform(0.03, 0.12) + uniform(0.3, 0.5) * position.clip(-0.3, 1.3)
    image += uniform(0.3, 1.2) * body * sample_detail(source, texture_x, y - uniform(0, 0.25) * (1 - position))
    image += body * (0.02 * make_smooth_noise(SIDE_LENGTH, 8, rng) + 0.008 * make_smooth_noise(SIDE_LENGTH, 30, rng))
    margin = max(0.5 - (depth / 2 + 0.04) / (2 * half_width), 0)
    return make_boxed_source(image.clip(0), (margin, -top / (bottom - top), 1 - margin, (1 - top) / (bottom - top)))


def draw_abdomen(source, rng):
    """Return a frontal abdominal view, with at most the bases of the lungs."""
    uniform = rng.uniform
    x, y = make_grid((-0.65, 0.65), (uniform(-0.25, 0.2), uniform(1.1, 1.5)), rng)
    flank_distance = uniform(0.5, 0.75) + uniform(0, 0.25) * (y - 0.5) ** 2 - np.abs(x)
    body = np.sqrt(np.clip(flank_distance / uniform(0.1, 0.45), 0, 1))
    image = 0.55 * body + uniform(0, 0.15) * draw_band(x, 0.15, 0.3)
    image += uniform(0.08, 0.25) * draw_spine(x, y, uniform(0.06, 0.09), uniform(0.11, 0.15), rng)
    dome_y = uniform(0.8, 2.5) * (np.abs(x) - 0.27) ** 2 + uniform(-0.08, 0.08) * x
    image -= uniform(0.2, 0.45) * draw_step(dome_y - y, 0.03) * draw_band(np.abs(x) - 0.3, 0.2, 0.06)
    rib_phase = (y - uniform(0.4, 1.1) * np.abs(x)) * uniform(45, 60)
    image += uniform(0, 0.06) * body * np.clip(2 * np.sin(rib_phase), 0, 1) * draw_step(0.3 + np.abs(x) / 2 - y, 0.1)
    pelvis_y = y - uniform(0.9, 1.1)
    wings = draw_ellipse(np.abs(x) - 0.3, pelvis_y, uniform(0.18, 0.25), 0.24, 0.1)
    inlet = draw_ellipse(x, pelvis_y - 0.22, uniform(0.17, 0.24), 0.18, 0.15)
    image += uniform(0.05, 0.22) * wings * (1 - inlet)
    gas = draw_step(make_smooth_noise(SIDE_LENGTH, int(rng.integers(6, 20)), rng) - uniform(0, 1.3), uniform(0.2, 1))
    image -= uniform(0.05, 0.3) * gas * draw_ellipse(x, y - 0.6, 0.5, 0.55, 0.3)
    image += uniform(0.3, 1) * body * sample_detail(source, x + 0.5, 0.75 + 0.6 * y)
    return make_boxed_source(image.clip(0), (0.12, 0.1, 0.88, 0.85))


def draw_axial_slice(source, rng):
    """Return an axial CT slice of the chest, in a lung or a soft-tissue window."""
    uniform = rng.uniform
    x, y = make_grid((-0.6, 0.6), (-0.6, 0.6), rng)
    y = y * uniform(1, 1.45)
    body = draw_ellipse(x, y, uniform(0.52, 0.65), uniform(0.5, 0.6), 0.03)
    cavity = draw_ellipse(np.abs(x) - 0.21, y - 0.02, uniform(0.19, 0.25), uniform(0.33, 0.42), 0.05)
    heart = draw_ellipse(x - uniform(0, 0.1), y + uniform(0, 0.18), uniform(0.08, 0.24), uniform(0.15, 0.27), 0.08)
    vertebra = draw_ellipse(x, y - 0.25, 0.08, 0.11, 0.15)
    lungs = cavity * (1 - heart) * (1 - vertebra)
    vessels = make_smooth_noise(SIDE_LENGTH, int(rng.integers(20, 70)), rng).clip(0.7) - 0.7
    image = 0.7 * body + uniform(0, 0.3) * vertebra - lungs * (uniform(0.45, 0.7) - uniform(0, 0.3) * vessels)
    image += uniform(0, 1) * body * sample_detail(source, y + 0.5, x + 0.5)
    return make_boxed_source(image.clip(0), (0.13, 0.2, 0.87, 0.8))
