"""Data augmentation that varies the anatomy, framing and acquisition of a training image."""

import cv2
import numpy as np

from fastcxr.anatomy.finder import fill_polygons

MIRRORED_POINT_ORDER = np.r_[32:64, 0:32]


def augment_image(sample, side, rng, mirrored_order=MIRRORED_POINT_ORDER, mirror_probability=0.15):
    """Return an augmented float32 image of shape (side, side) with values in [0, 1], and its outline.

    The first 64 points of the outline are the lungs. `mirrored_order` permutes the points of a mirrored outline.
    """
    pixels, outline = sample.pixels, sample.outline
    if rng.random() < mirror_probability:
        pixels, outline = pixels[:, ::-1].copy(), (outline * [-1, 1] + [pixels.shape[1], 0])[mirrored_order]
    image, outline, is_padding = warp_randomly(pixels, outline, side, rng)
    image = stretch_contrast(image)
    if rng.random() < 0.35:
        image = add_opacities(image, outline[:64], rng)
    image = perturb_intensities(image, rng)
    if rng.random() < 0.6:
        image[is_padding] = rng.choice([0, 0, 0, 1, rng.random()])
    draw_artefacts(image, rng)
    return stretch_contrast(image), outline


def pad_or_crop(sample, rng):
    """Return `sample` with a wide constant border, or cropped into the edges of its lungs."""
    size = np.array(sample.pixels.shape[::-1])
    if rng.random() < 0.6:
        (left, top), (right, bottom) = (rng.uniform(0, 0.5, (2, 2)) * size).astype(int)
        intensity = rng.choice([0, 0, 255, rng.integers(256)])
        pixels = np.pad(sample.pixels, ((top, bottom), (left, right)), constant_values=intensity)
        return sample._replace(pixels=pixels, outline=sample.outline + np.array([left, top]))
    crop_margins = rng.uniform(-0.15, 1, (2, 2)) ** 3 * [[0.1, 0.15], [0.1, 0.3]] * np.ptp(sample.outline, axis=0)
    corners = np.array([sample.outline.min(axis=0) + crop_margins[0], sample.outline.max(axis=0) - crop_margins[1]])
    (left, top), (right, bottom) = corners.clip(0, size).astype(int)
    return sample._replace(pixels=sample.pixels[top:bottom, left:right], outline=sample.outline - np.array([left, top]))


def stretch_contrast(image):
    return cv2.normalize(image, None, 0, 1, cv2.NORM_MINMAX, cv2.CV_32F).clip(0, 1)


def make_smooth_noise(side, grid_size, rng):
    return cv2.resize(
        rng.standard_normal((grid_size, grid_size), np.float32), (side, side), interpolation=cv2.INTER_CUBIC
    )


def warp_randomly(pixels, outline, side, rng):
    """Randomly crop or pad, rotate and deform `pixels`. Return the image, its outline and the padding mask."""
    size, low, high = np.array(pixels.shape[::-1]), outline.min(axis=0), outline.max(axis=0)
    margins, extent = np.array([low, size - high]), high - low
    margin_mode = rng.random()
    if margin_mode < 0.35:
        margins = margins + rng.normal(0, 0.03, (2, 2)) * extent
    elif margin_mode < 0.85:
        margins = margins * rng.uniform(0, 1.1, (2, 2)) + rng.normal(0, 0.03, (2, 2)) * extent
    else:
        margins = margins + rng.uniform(0, 0.3, (2, 2)) * extent * rng.integers(0, 2, 2)
    low, high = low - margins[0], high + margins[1]
    angle = rng.normal(0, 0.04 if rng.random() < 0.8 else 0.12)
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * (high - low) / side
    shift = (low + high) / 2 - linear @ [side / 2, side / 2]
    strength = side * rng.uniform(0, 0.022)
    deformation = [strength * make_smooth_noise(side, 4, rng), 1.3 * strength * make_smooth_noise(side, 5, rng)]
    centres = np.arange(side, dtype=np.float32) + 0.5
    x, y = centres + deformation[0], centres[:, None] + deformation[1]
    maps = [a * x + b * y + (c - 0.5) for a, b, c in np.c_[linear, shift].tolist()]
    blurred = cv2.GaussianBlur(pixels.astype(np.float32), (5, 5), rng.uniform(0.3, 0.5) * (high - low).mean() / side)
    image = cv2.remap(blurred, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    warped_outline = affine_outline = (outline - shift) @ np.linalg.inv(linear).T
    for _ in range(4):  # the deformation maps output to input, so invert it for points by fixed-point iteration
        columns, rows = warped_outline.clip(0, side - 1).astype(int).T
        warped_outline = affine_outline - np.stack([axis[rows, columns] for axis in deformation], axis=1)
    return image, warped_outline, (maps[0] < -1) | (maps[0] > size[0]) | (maps[1] < -1) | (maps[1] > size[1])


def add_opacities(image, outline, rng):
    side = len(image)
    lungs = cv2.blur((fill_polygons(outline.reshape(2, -1, 2), side) > 0).astype(np.float32), (5, 5))
    patches = 0.4 * make_smooth_noise(side, rng.integers(3, 10), rng) + 0.1 * make_smooth_noise(side, 32, rng) + 0.25
    opacity_intensity = float(np.median(image[side // 2 :, side // 3 : -side // 3]))
    return image + lungs * patches.clip(0, 0.8) * cv2.blur(opacity_intensity - image, (3, 3)).clip(0)


def perturb_intensities(image, rng):
    """Randomly change the tone curve, illumination, sharpness and noise of `image`."""
    side = len(image)
    image = image.clip(0, 1) ** float(np.exp(rng.normal(0, 0.35)))
    image += rng.uniform(-0.5, 1) * image * (1 - image) * (2 * image - 1)
    image += rng.uniform(0, 0.06) * make_smooth_noise(side, 3, rng)
    if rng.random() < 0.4:
        width = int(rng.choice([3, 7, 15, 31]))
        image += rng.uniform(-0.7, 1.5) * (image - cv2.blur(image, (width, width)))
    if rng.random() < 0.3:
        image += rng.uniform(0, 0.02) * rng.standard_normal(image.shape, np.float32)
    return image.clip(0, 1) if rng.random() < 0.5 else stretch_contrast(image)


def draw_artefacts(image, rng):
    """Draw random wires and letters on `image`, in place."""
    side = len(image)
    if rng.random() < 0.25:
        overlay, t = np.zeros(image.shape, np.uint8), np.linspace(0, 1, 16)[:, None]
        for start, control_point, end in rng.uniform(0, side, (rng.integers(1, 4), 3, 2)):
            curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control_point + t**2 * end
            cv2.polylines(overlay, [curve.astype(np.int32)], False, 255, 1, cv2.LINE_AA)
        image += overlay * np.float32(rng.uniform(0.03, 0.25) / 255)
    if rng.random() < 0.2:
        overlay, text = np.zeros(image.shape, np.uint8), "".join(rng.choice(list("ABLRPab12"), rng.integers(1, 4)))
        cv2.putText(overlay, text, rng.integers(0, side, 2).tolist(), 0, side / 400, 255, 1, cv2.LINE_AA)
        image += overlay / np.float32(255) * (int(rng.random() < 0.7) - image)
