"""Slow float64 reference implementations of the kernels and solvers, written from their definitions."""

import numpy as np
from scipy import ndimage


def scale_to_unit_range(image):
    max_value = {"uint8": 255, "uint16": 65535}.get(image.dtype.name, 1)
    return image.astype(np.float64) / max_value


def resize_image(image, size):
    def compute_weights(n_in, n_out):
        scale = n_in / n_out
        distance = np.abs((np.arange(n_in) + 0.5) - (np.arange(n_out)[:, None] + 0.5) * scale)
        triangle = np.maximum(0, 1 - distance / max(scale, 1))
        return triangle / triangle.sum(axis=1, keepdims=True)

    return (
        compute_weights(image.shape[0], size[0])
        @ scale_to_unit_range(image)
        @ compute_weights(image.shape[1], size[1]).T
    )


def compute_hog(image, cell=(16, 16), block=(2, 2), bins=9, signed=False, norm="L2-Hys"):
    padded = np.pad(scale_to_unit_range(image), 1, mode="edge")
    gx, gy = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    period = 360 if signed else 180
    width = period / bins
    angle = np.degrees(np.arctan2(-gy, gx))[..., None]
    distance = np.abs((angle - (np.arange(bins) + 0.5) * width + period / 2) % period - period / 2)
    bin_weights = np.maximum(0, 1 - distance / width) if bins > 1 else np.ones_like(distance)
    votes = np.hypot(gx, gy)[..., None] * bin_weights

    def compute_spatial_weights(c, b):
        p = np.arange(b * c)
        window = np.exp(-((p - (b * c - 1) / 2) ** 2) / (2 * (b * c / 2) ** 2))
        return window / window.sum() * np.maximum(0, 1 - np.abs((p + 0.5) / c - 0.5 - np.arange(b)[:, None]))

    down, across = compute_spatial_weights(cell[0], block[0]), compute_spatial_weights(cell[1], block[1])
    eps = 2.0**-23
    blocks = []
    for x in range(0, image.shape[1] - across.shape[1] + 1, cell[1]):
        for y in range(0, image.shape[0] - down.shape[1] + 1, cell[0]):
            h = np.einsum("ap,bq,pqk->bak", down, across, votes[y : y + down.shape[1], x : x + across.shape[1]]).ravel()
            if norm.startswith("L1"):
                h = h / (h.sum() + eps)
            if norm.startswith("L2"):
                h = h / (np.linalg.norm(h) + eps)
            if norm == "L1-sqrt":
                h = np.sqrt(h)
            if norm == "L2-Hys":
                h = np.minimum(h, 0.2)
                h = h / (np.linalg.norm(h) + eps)
            blocks.append(h)
    return np.concatenate(blocks)


def fit_dcv(X, y, alpha):
    """Return the discriminant directions W, of shape (features, classes - 1), and the removed directions U."""
    X = X.astype(np.float64)
    means = np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])
    _, singular, axes = np.linalg.svd(X - means[np.unique(y, return_inverse=True)[1]], full_matrices=False)
    values = singular[singular**2 > 1e-10 * singular[0] ** 2] ** 2
    r = next(r for r in range(len(values) + 1) if values[r:].sum() <= alpha * values.sum())
    U = axes[:r].T
    common = means - means @ U @ U.T
    return np.linalg.svd(common - common.mean(axis=0), full_matrices=False)[2][: len(means) - 1].T, U


def compute_grid_surf(image, step=8, block_widths=(32, 64, 96, 128), points=None):
    """Sums the pixels of every box directly. `points` lists (x, y, block width); by default, the whole grid."""
    first = (step + 1) // 2 - 1
    rows, columns = image.shape
    if points is None:
        points = [
            (x, y, b) for b in block_widths for x in range(first, columns, step) for y in range(first, rows, step)
        ]
    index = np.arange(20) - 9.5
    gaussian = np.exp(-(index[:, None] ** 2 + index**2) / (2 * 3.3**2))
    descriptors = []
    for x, y, block_width in points:
        half = max(1, round(block_width / 20))
        offsets = np.rint(index * block_width / 20).astype(int)[:, None] + np.arange(-half, half)
        ys, xs = np.clip(y + offsets, 0, rows - 1), np.clip(x + offsets, 0, columns - 1)
        boxes = image[ys[:, None, :, None], xs[None, :, None, :]]  # (20, 20, box rows, box columns)
        boxes = scale_to_unit_range(boxes) - scale_to_unit_range(
            boxes[..., :1, :1]
        )  # so that a flat box sums to exactly zero
        u = gaussian * (boxes[..., half:].sum(axis=(2, 3)) - boxes[..., :half].sum(axis=(2, 3)))
        v = gaussian * (boxes[:, :, half:].sum(axis=(2, 3)) - boxes[:, :, :half].sum(axis=(2, 3)))
        sums = np.stack([u, v, abs(u), abs(v)], axis=-1).reshape(4, 5, 4, 5, 4).sum(axis=(1, 3)).ravel()
        descriptors.append(sums / (np.linalg.norm(sums) + 2.0**-23))
    return np.array(descriptors)


def compute_squared_distances(x, words):
    return np.stack([np.square(x.astype(np.float64) - word).sum(axis=1) for word in words], axis=1)


def run_lloyd_iterations(x, words, rounds):
    for _ in range(rounds):
        labels = compute_squared_distances(x, words).argmin(axis=1)
        words = np.stack([x[labels == j].mean(axis=0, dtype=np.float64) for j in range(len(words))])
    return words


def compute_lbp_differences(image, points, radius):
    """Return each bilinear sample minus its centre pixel, with shape (points, rows, columns)."""
    margin = int(np.ceil(radius)) + 1
    padded, (rows, columns) = np.pad(image.astype(np.float64), margin), image.shape
    differences = np.zeros((points, rows, columns))
    for p, angle in enumerate(2 * np.pi * np.arange(points) / points):
        y, x = np.round([-radius * np.sin(angle), radius * np.cos(angle)], 5)
        for row in (int(np.floor(y)), int(np.floor(y)) + 1):
            for column in (int(np.floor(x)), int(np.floor(x)) + 1):
                shifted = padded[margin + row :, margin + column :][:rows, :columns]
                differences[p] += (1 - abs(y - row)) * (1 - abs(x - column)) * (shifted - image)
    return differences


def compute_lbp_code(bits, method):
    bits, points = list(map(int, bits)), len(bits)
    rotations = [sum(bit << p for p, bit in enumerate(bits[k:] + bits[:k])) for k in range(points)]
    uniform = sum(a != b for a, b in zip(bits, bits[1:] + bits[:1], strict=True)) <= 2
    if method in ("default", "ror"):
        return rotations[0] if method == "default" else min(rotations)
    if method == "uniform":
        return sum(bits) if uniform else points + 1
    if not uniform or sum(bits) in (0, points):
        return 0 if not any(bits) else points * (points - 1) + 2 - uniform
    return 1 + (sum(bits) - 1) * points + -rotations.index(min(rotations)) % points


def compute_texture_features(image, mask, bins):
    """Return selected features of each radiomic family, from matrices that are counted pixel by pixel."""
    from scipy import stats

    values = image[mask].astype(np.float64)
    levels = np.where(mask, np.digitize(image, np.histogram_bin_edges(image[mask], bins)[:-1]), 0)
    level_at = {position: level for position, level in np.ndenumerate(levels) if level}
    pairs, runs = [], []
    for dy, dx in [(0, 1), (1, 1), (1, 0), (1, -1)]:
        level_pairs = [
            (level, level_at[y + dy, x + dx]) for (y, x), level in level_at.items() if (y + dy, x + dx) in level_at
        ]
        pairs.append(np.array(level_pairs + [pair[::-1] for pair in level_pairs]))
        starts = [(y, x, level) for (y, x), level in level_at.items() if level_at.get((y - dy, x - dx)) != level]
        runs.append(
            np.array(
                [
                    (v, next(n for n in range(10**4) if level_at.get((y + n * dy, x + n * dx)) != v))
                    for y, x, v in starts
                ]
            )
        )
    zones = np.array(
        [
            (v, n)
            for v in set(level_at.values())
            for n in np.bincount(ndimage.label(levels == v, np.ones((3, 3)))[0].ravel())[1:]
        ]
    )
    neighbour_levels = {
        (y, x): [
            level_at[y + a, x + b] for a in (-1, 0, 1) for b in (-1, 0, 1) if (a or b) and (y + a, x + b) in level_at
        ]
        for y, x in level_at
    }
    dependence = np.array(
        [(level, 1 + neighbour_levels[position].count(level)) for position, level in level_at.items()]
    )
    tone_difference = sum(
        (levels == v).sum() / len(values) * abs(v - np.mean(neighbour_levels[position] or v))
        for position, v in level_at.items()
    )
    low, high = np.percentile(values, [10, 90])
    middle = values[(values >= low) & (values <= high)]

    def compute_entropy(rows):
        return stats.entropy(np.unique(rows, axis=0, return_counts=True)[1], base=2)

    return {
        "firstorder_90Percentile": high,
        "firstorder_Kurtosis": stats.kurtosis(values, fisher=False),
        "firstorder_RobustMeanAbsoluteDeviation": np.abs(middle - middle.mean()).mean(),
        "firstorder_Entropy": compute_entropy(levels[mask]),
        "glcm_Contrast": np.mean([np.square(np.diff(p)).mean() for p in pairs]),
        "glcm_Correlation": np.mean([np.corrcoef(p.T)[0, 1] for p in pairs]),
        "glcm_JointEntropy": np.mean([compute_entropy(p) for p in pairs]),
        "glrlm_LongRunHighGrayLevelEmphasis": np.mean([np.square(r.prod(axis=1)).mean() for r in runs]),
        "glrlm_RunEntropy": np.mean([compute_entropy(r) for r in runs]),
        "glszm_LargeAreaLowGrayLevelEmphasis": np.square(zones[:, 1] / zones[:, 0]).mean(),
        "glszm_ZoneEntropy": compute_entropy(zones),
        "gldm_SmallDependenceHighGrayLevelEmphasis": np.square(dependence[:, 0] / dependence[:, 1]).mean(),
        "gldm_DependenceEntropy": compute_entropy(dependence),
        "ngtdm_Coarseness": 1 / tone_difference,
    }


def _compute_triangle_weights(centres, n, radius):
    weights = np.maximum(0, 1 - np.abs(np.clip(centres, 0, n - 1)[..., None] - np.arange(n)) / max(1, abs(radius)))
    return weights / weights.sum(axis=-1, keepdims=True)


def warp_image(image, affine, shape):
    """Filter each column onto an output row's line, then along that line."""
    (a, b, c), (d, e, f) = np.asarray(affine, float) / [shape[1], shape[0], 1]
    if abs(b) > abs(a):
        return warp_image(image, np.asarray(affine)[:, [1, 0, 2]], shape[::-1]).T
    out, columns = np.empty(shape), np.arange(image.shape[1]) + 0.5
    for row, v in enumerate(np.arange(shape[0]) + 0.5):
        ys = d * (columns - b * v - c) / a + e * v + f
        line = (_compute_triangle_weights(ys - 0.5, len(image), e - b * d / a) * image.T).sum(axis=1)
        out[row] = _compute_triangle_weights(a * (np.arange(shape[1]) + 0.5) + b * v + c - 0.5, len(line), a) @ line
    return out


def sample_stage_view(image, outline, mean, view):
    """Return the pixels that a shape regression stage samples for `view`, and the frame of `outline`."""
    is_strip_view, extent, rows, columns = view[:4]
    frame = np.linalg.lstsq(np.c_[mean, np.ones(64)], outline)[0].T
    if not is_strip_view:
        wider = frame @ [[extent, 0, (1 - extent) / 2], [0, extent, (1 - extent) / 2], [0, 0, 1]]
        return warp_image(image, wider, (rows, columns)), frame
    lines = []
    for curve, mean_curve in zip(outline.reshape(2, 32, 2), mean.reshape(2, 32, 2), strict=True):
        dx, dy = (np.roll(mean_curve, -1, axis=0) - np.roll(mean_curve, 1, axis=0)).T
        normals = np.c_[dy, -dx] / np.hypot(dx, dy)[:, None] @ frame[:, :2].T
        along = np.arange(columns // 2) * 64 / columns
        lines.append([np.interp(along, np.arange(32), values, period=32) for values in np.c_[curve, normals].T])
    x, y, dx, dy = np.concatenate(lines, axis=1)
    steps = ((np.arange(rows)[:, None] + 0.5) / rows - 0.5) * extent
    return ndimage.map_coordinates(image, [y + steps * dy - 0.5, x + steps * dx - 0.5], order=1, mode="nearest"), frame


def compute_stage_output(inputs, layers):
    values = inputs[:-128].astype(float)
    for index, (weights, scales, biases) in enumerate(layers):
        values = (values.reshape(len(biases), -1) @ (weights * scales.astype(float)) + biases).ravel()
        values = values if index == len(layers) - 1 else np.maximum(values, 0)
        values = np.r_[values, inputs[-128:]] if index == 0 else values
    return values
