"""Generates the labelled examples of the view check. Every family passes through the same augmentation."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from lung_training.augmentation import (
    MIRRORED_POINT_ORDER,
    add_opacities,
    draw_artefacts,
    pad_or_crop,
    perturb_intensities,
    stretch_contrast,
    warp_randomly,
)
from lung_training.confidence import crop_detail, draw_random_shapes, make_mask_image, make_noise_image
from lung_training.stages import IMAGE_SIZE

from fastcxr import draw_phantom
from fastcxr.anatomy.finder import fill_polygons, locate_lungs
from fastcxr.kernels import resize
from view_training.drawings import draw_abdomen, draw_axial_slice, draw_lateral, draw_step, make_boxed_source
from view_training.sources import ABDOMINAL_IMAGES, LATERAL_IMAGES, Source, get_frontal_weight


def mirror_source(source):
    outline = (source.outline * [-1, 1] + [source.pixels.shape[1], 0])[MIRRORED_POINT_ORDER]
    return source._replace(pixels=source.pixels[:, ::-1].copy(), outline=outline)


def rotate_source(source, degrees):
    height, width = source.pixels.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    pixels = cv2.warpAffine(source.pixels, matrix, (width, height))
    return source._replace(pixels=pixels, outline=source.outline @ matrix[:, :2].T + matrix[:, 2])


def add_white_out(image, outline, rng):
    """Fill one lung or both with soft tissue, from the base up to a random level."""
    curves = outline.reshape(2, -1, 2)
    labels = fill_polygons(curves, IMAGE_SIZE)
    region = labels > 0 if (is_bilateral := rng.random() < 0.3) else labels == rng.integers(1, 3)
    region = cv2.dilate(region.astype(np.float32), np.ones((7, 7), np.uint8))
    level = outline[:, 1].min() + np.ptp(outline[:, 1]) * rng.uniform(-0.5, 0.6)
    rows = np.arange(IMAGE_SIZE, dtype=np.float32)[:, None]
    weights = cv2.blur(region, (7, 7)) * draw_step(rows - float(level), rng.uniform(4, 50))
    tissue = float(np.quantile(image[IMAGE_SIZE // 2 :: 4, IMAGE_SIZE // 3 : -IMAGE_SIZE // 3 : 4], 0.6))
    detail = image - cv2.blur(image, (9, 9))
    strength = rng.uniform(0.4, 0.8) if is_bilateral else rng.uniform(0.7, 1)
    return image + strength * weights * (tissue + rng.uniform(0.2, 0.6) * detail - image)


def draw_annotations(image, rng):
    """Draw the arrows, panel letters and devices of published and bedside images on `image`, in place."""
    overlay = np.zeros(image.shape, np.uint8)
    for x, y in rng.integers(0, IMAGE_SIZE, (rng.integers(1, 5), 2)).tolist():
        dx, dy = rng.integers(-14, 15, 2).tolist()
        choice = rng.random()
        if choice < 0.4:
            cv2.arrowedLine(overlay, (x, y), (x + dx, y + dy), 255, int(rng.integers(1, 3)), cv2.LINE_AA, 0, 0.4)
        elif choice < 0.7:
            cv2.putText(overlay, str(rng.choice(["A", "b", "Day 7", "AP SUPINE"])), (x, y), 0, 0.4, 255, 1, cv2.LINE_AA)
        else:
            cv2.ellipse(overlay, (x, y), (2 + abs(dx) // 2, 2 + abs(dy) // 2), 0, 0, 360, 150, -1, cv2.LINE_AA)
    image += overlay / np.float32(255) * (int(rng.random() < 0.8) - image)


def augment_source(source, rng):
    """Return a randomly framed and exposed float32 image of `source`, and its outline."""
    if rng.random() < 0.12:
        source = pad_or_crop(source, rng)
    image, outline, is_padding = warp_randomly(source.pixels, source.outline, IMAGE_SIZE, rng)
    image, pathology = stretch_contrast(image), rng.random()
    if pathology < 0.2:
        image = add_opacities(image, outline, rng)
    elif pathology < 0.32:
        image = add_white_out(image, outline, rng)
    exposure = rng.random()
    if exposure < 0.08:  # unwindowed
        image = image.clip(0, 1) ** rng.uniform(1.5, 3)
    elif exposure < 0.16:  # a narrow window
        image = stretch_contrast(image.clip(rng.uniform(0, 0.3), rng.uniform(0.7, 1)))
    image = perturb_intensities(image, rng)
    if rng.random() < 0.6:
        image[is_padding] = rng.choice([0, 0, 0, 1, rng.random()])
    draw_artefacts(image, rng)
    if rng.random() < 0.15:
        draw_annotations(image, rng)
    if rng.random() < 0.08:
        side_length = int(rng.integers(44, 128))
        thumbnail = cv2.resize(image, (side_length, side_length), interpolation=cv2.INTER_AREA)
        image = cv2.resize(thumbnail, image.shape)
    return stretch_contrast(image), outline


def make_frontal(source, rng):
    return augment_source(rotate_source(source, rng.uniform(-20, 20)) if rng.random() < 0.06 else source, rng)[0]


def make_phantom(source, rng):
    """Return a phantom, which replaces `source`. Its seeds differ from those of the tests and the demo."""
    size, opacity = int(rng.choice([48, 64, 96, 128, 160])), rng.uniform(-0.5, 1.5)
    pixels = draw_phantom(
        10**6 + int(rng.integers(10**6)), int(rng.integers(9)), opacity, size, textured=rng.random() < 0.3
    )
    if rng.random() < 0.6:
        return pixels
    pixels = cv2.resize(pixels, (IMAGE_SIZE, IMAGE_SIZE))
    return augment_source(Source(pixels, locate_lungs(pixels).outline.reshape(-1, 2)), rng)[0]


def make_upright(source, rng):
    return make_phantom(source, rng) if rng.random() < 0.04 else augment_source(source, rng)[0]


def make_rotated(source, rng):
    if rng.random() < 0.3:
        return augment_source(rotate_source(source, rng.uniform(45, 135) * rng.choice([-1, 1])), rng)[0]
    return np.rot90(make_upright(source, rng), rng.choice([1, 3]))


def make_single_lung(source, rng):
    """Return one lung and the spine, stretched to the width of a chest. It resembles a lateral view."""
    source = mirror_source(source) if rng.random() < 0.5 else source
    (left, _), (right, _) = source.outline.min(axis=0), source.outline.max(axis=0)
    edge = max(int(left + (right - left) * rng.uniform(0.5, 0.68)), 16)
    rows = np.linspace(-1, 1, len(source.pixels), dtype=np.float32)[:, None]
    columns = np.arange(source.pixels.shape[1], dtype=np.float32)
    skin = edge - rng.uniform(0, 20) * rows**2
    pixels = (source.pixels * draw_step(skin - columns, rng.uniform(2, 25)))[:, : edge + rng.integers(0, 30)]
    outline = np.c_[left + (source.outline[:, 0] - left) * (edge - left) / (right - left), source.outline[:, 1]]
    return augment_source(Source(pixels.astype(np.uint8), outline), rng)[0]


def make_abdomen_crop(source, rng):
    """Return the part of `source` from the lung bases down, stretched to a square."""
    top = int(source.outline[:, 1].min() + np.ptp(source.outline[:, 1]) * rng.uniform(0.68, 0.9))
    top = min(max(top, 0), len(source.pixels) - 24)
    pixels = cv2.resize(source.pixels[top:], source.pixels.shape[::-1])
    return augment_source(source._replace(pixels=pixels), rng)[0]


def make_wrong_detail(source, rng):
    """Return the low frequencies of a chest with the high frequencies of one stretched lung or of a rotated chest.

    The lung finder fits any two dark regions, so these make the network require ribs, clavicles and a central spine.
    """
    image = augment_source(source, rng)[0]
    if rng.random() < 0.5:
        other = make_single_lung(source, rng)
    else:
        other = np.rot90(augment_source(source, rng)[0], rng.integers(1, 4))
    sigma, other = rng.uniform(5, 10), np.ascontiguousarray(other)
    return cv2.GaussianBlur(image - other, (0, 0), sigma) + other


def make_non_radiograph(source, rng):
    transform = rng.choice([crop_detail, crop_detail, draw_random_shapes, make_mask_image, make_noise_image])
    return transform(*augment_source(source, rng), rng)


def make_augmented(source, rng):
    return augment_source(source, rng)[0]


class Family(NamedTuple):
    """A type of example. Each of its `count` images is also mirrored."""

    make_image: Callable  # (source, rng) -> image
    status: str  # a value of ViewStatus
    count: int
    draw_source: Callable | None = None  # (frontal source, rng) -> source
    real_sources: tuple[str, ...] = ()  # the names of its NIH images; by default, it starts from the frontal ones


FAMILIES = {
    "frontal": Family(make_frontal, "frontal", 18_000),
    "phantom": Family(make_phantom, "frontal", 700),
    "upside_down": Family(lambda source, rng: make_upright(source, rng)[::-1], "upside_down", 2_500),
    "rotated": Family(make_rotated, "rotated", 2_000),
    "inverted": Family(lambda source, rng: 1 - stretch_contrast(make_upright(source, rng)), "inverted", 1_200),
    "drawn_lateral": Family(make_augmented, "other_view", 5_000, draw_lateral),
    "real_lateral": Family(make_augmented, "other_view", 2_000, real_sources=LATERAL_IMAGES),
    "single_lung": Family(make_single_lung, "other_view", 2_000),
    "wrong_detail": Family(make_wrong_detail, "other_view", 700),
    "drawn_abdomen": Family(make_augmented, "other_view", 900, draw_abdomen),
    "real_abdomen": Family(make_augmented, "other_view", 300, real_sources=ABDOMINAL_IMAGES),
    "abdomen_crop": Family(make_abdomen_crop, "other_view", 700),
    "axial_slice": Family(make_augmented, "other_view", 400, draw_axial_slice),
    "non_radiograph": Family(make_non_radiograph, "other_view", 1_500),
}
_EXAMPLES_PER_DRAWING = 4


def generate_images(name, sources, count, seed):
    """Return `count` uint8 images of the family `name`, of the size that the lung finder reads."""
    family, rng = FAMILIES[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    if family.real_sources:
        pool = [source for source in sources if source.name in family.real_sources]
        # The lung finder's outline is meaningless here, and only the framing depends on it.
        pool = [make_boxed_source(source.pixels, (0.15, 0.1, 0.85, 0.8)) for source in pool]
    else:
        weights = np.array(list(map(get_frontal_weight, sources)))
        pool = [sources[index] for index in rng.choice(len(sources), count, p=weights / weights.sum())]
    if family.draw_source:
        pool = [family.draw_source(source, rng) for source in pool[::_EXAMPLES_PER_DRAWING]]
    images = np.empty((count, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for index in range(count):
        image = family.make_image(pool[index % len(pool)], rng)
        images[index] = 255 * resize(image, IMAGE_SIZE, stretch=True, n_threads=1) + 0.5
    return images
