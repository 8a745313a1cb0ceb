"""Random geometry and image quality, so that the network depends on neither the detector nor the export."""

import cv2
import numpy as np

FRAME_SIZE, MARGIN = 256, 16  # of a prepared crop, in pixels
CROP_SIZE = FRAME_SIZE + 2 * MARGIN
GREY_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)


def sample_geometry(rng):
    """Return the 2 x 3 matrix from the unit square of the network's input to the unit square of the lung frame."""
    angle = rng.normal(0, 0.055)
    scales = np.exp(rng.uniform(-0.14, 0.08) + rng.normal(0, 0.035, 2))
    scales[0] *= -1 if rng.random() < 0.35 else 1
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scales
    centre = 0.5 + rng.uniform(-0.05, 0.05, 2)
    return np.column_stack([linear, centre - linear @ (0.5, 0.5)])


def warp_crop(crop, geometry, size):
    """Return the `size` x `size` view of a prepared crop, or of a mask of its shape, that `geometry` selects."""
    linear = geometry[:, :2] * FRAME_SIZE / size
    offset = geometry[:, 2] * FRAME_SIZE + MARGIN + linear.sum(axis=1) / 2 - 0.5
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    matrix = np.column_stack([linear, offset])
    return cv2.warpAffine(crop, matrix, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def change_tone(image, rng):
    """Apply a random window, gamma and S-curve to a uint8 image, and return float32."""
    low, high = rng.normal(-0.02, 0.06), rng.normal(1.02, 0.05)
    levels = np.clip((GREY_LEVELS - low) / (high - low), 0, 1) ** np.exp(rng.normal(0, 0.3))
    levels -= rng.uniform(-0.5, 0.7) * np.sin(2 * np.pi * levels) / (2 * np.pi)
    return cv2.LUT(image, levels.astype(np.float32))


def sample_smooth_field(rng, shape, deviation):
    return cv2.resize(rng.normal(0, deviation, (3, 3)).astype(np.float32), shape)


def change_local_contrast(image, rng):
    """Imitate the multiscale processing of digital detectors, and uneven exposure."""
    coarse_size = int(rng.integers(6, 28))
    coarse = cv2.resize(cv2.GaussianBlur(image[::4, ::4], (0, 0), len(image) / 8 / coarse_size), image.shape)
    detail_gain = np.exp(rng.normal(0.1, 0.25))
    return coarse + np.float32(detail_gain) * (image - coarse) + sample_smooth_field(rng, image.shape, 0.03)


def change_sharpness(image, rng):
    choice = rng.random()
    if choice < 0.38:
        return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.4))
    if choice < 0.48:
        reduced_size = int(len(image) * rng.uniform(0.45, 0.9))
        return cv2.resize(cv2.resize(image, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA), image.shape)
    if choice < 0.8:
        detail = image - cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 2.2))
        return image + np.float32(rng.uniform(0.3, 1.8)) * detail
    return image


def add_noise(image, rng):
    noise = rng.standard_normal(image.shape, dtype=np.float32)
    return image + np.float32(rng.uniform(0, 0.025)) * noise


def compress_image(image, rng):
    low, high = image.min(), image.max()
    quantised = cv2.convertScaleAbs(image, alpha=255 / (high - low + 1e-6), beta=-255 * low / (high - low + 1e-6))
    _, encoded = cv2.imencode(".jpg", quantised, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 95))])
    return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE) * np.float32((high - low) / 255) + low


def add_border_or_marker(image, rng):
    """Imitate a collimator's edge, or burned-in text near the top."""
    image, size = image.copy(), len(image)
    if rng.random() < 0.5:
        np.rot90(image, rng.integers(4))[: int(size * rng.uniform(0.02, 0.1))] = rng.choice([0, 0, 1])
        return image
    text = "".join(rng.choice(list("APLRSUINE0123 "), rng.integers(1, 7)))
    origin = (int(size * rng.choice([0.02, 0.75]) + rng.integers(15)), int(size * rng.uniform(0.05, 0.2)))
    mask = cv2.putText(
        np.zeros(image.shape, np.uint8), text, origin, cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.25, 0.6), 1
    )
    image[mask > 0] = 1
    return image


QUALITY_CHANGES = (
    (0.6, change_local_contrast),
    (0.25, add_border_or_marker),
    (1.0, change_sharpness),
    (0.35, add_noise),
    (0.25, compress_image),
)


def change_quality(image, rng):
    """Return a uint8 image as another hospital might have exported it, in float32."""
    image = change_tone(image, rng)
    for probability, change in QUALITY_CHANGES:
        if rng.random() < probability:
            image = change(image, rng)
    return image
