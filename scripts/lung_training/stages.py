"""Fits the stages of the cascade in sequence, on augmented training images."""

import numpy as np
import torch
from torch import nn

from fastcxr.kernels.internal import OUTLINE_POINT_COUNT, DenseLayer, Stage
from lung_training.augmentation import augment_image, pad_or_crop

IMAGE_SIZE = 160
BATCH_SIZE = 256


def make_grid_view(extent, side, cell):
    return (0, extent, side, side, cell, cell)


def make_strip_view(extent, rows=32):
    return (1, extent, rows, 2 * OUTLINE_POINT_COUNT, 2, 4)


# Each stage's view, the rows in which its first layer reads the features, and the widths of its hidden layers.
STAGE_SPECS = [
    (make_grid_view(1.45, 64, 8), 1, (256, 128)),
    (make_grid_view(1.45, 64, 8), 1, (192, 128)),
    (make_grid_view(1.35, 96, 8), 1, (192, 128)),
    (make_grid_view(1.25, 96, 8), 1, (192, 128)),
    (make_strip_view(0.4), 32, (64,)),
    (make_strip_view(0.28), 32, (64,)),
    (make_strip_view(0.2), 32, (64,)),
]


class StageNetwork(nn.Module):
    """The floating-point, trainable equivalent of the layers of a `Stage`."""

    def __init__(self, inputs, rows, widths, dtype=torch.bfloat16):
        super().__init__()
        self.dtype = dtype  # float32 is faster on a CPU without bfloat16 instructions
        self.centre = inputs[:4000, : -2 * OUTLINE_POINT_COUNT].float().mean(0).view(rows, -1)
        sizes = [self.centre.shape[1], rows * widths[0] + 2 * OUTLINE_POINT_COUNT, *widths[1:-1]]
        self.linears = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in zip(sizes, widths, strict=True))
        self.biases = nn.ParameterList(torch.zeros(1 if i else rows, width) for i, width in enumerate(widths))
        self.linears[-1].weight.data *= 0.1

    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            x = inputs[:, : -2 * OUTLINE_POINT_COUNT].unflatten(1, self.centre.shape) - self.centre.to(self.dtype)
            x = (self.linears[0](x) + self.biases[0].to(self.dtype)).relu().flatten(1)
            x = self.linears[1](torch.cat([x, inputs[:, -2 * OUTLINE_POINT_COUNT :]], 1)) + self.biases[1]
            for linear, bias in zip(self.linears[2:], self.biases[2:], strict=True):
                x = linear(x.relu()) + bias
        return x

    def fit(self, inputs, compute_loss, epochs, learning_rate):
        """Minimise `compute_loss(outputs, rows)` over mini-batches of `inputs`."""
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(inputs)).split(BATCH_SIZE)]
        optimiser = torch.optim.AdamW(self.parameters(), weight_decay=0.2, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, learning_rate, len(batches), pct_start=0.1, anneal_strategy="linear"
        )
        for rows in batches:
            optimiser.zero_grad()
            compute_loss(self(inputs.index_select(0, rows)), rows).backward()
            optimiser.step()
            schedule.step()
        return self.requires_grad_(False)

    def quantize_layers(self, output_scale=1.0):
        """Round the weights to int8, with the centring folded into the first biases and `unit` into the last layer."""
        layers = []
        for index, (linear, bias) in enumerate(zip(self.linears, self.biases, strict=True)):
            gain = output_scale if index == len(self.linears) - 1 else 1
            weights, biases = gain * linear.weight.numpy().T, gain * bias.numpy()
            scales = np.abs(weights).max(axis=0) / 127 + np.float32(1e-20)
            rounded = np.rint(weights / scales).astype(np.int8)
            if index == 0:
                biases = biases - self.centre.numpy() @ (rounded * scales)
            layers.append(DenseLayer(rounded, scales, biases))
        return layers


def make_samples(images, sample_weights, count, rng):
    """Return `count` augmented uint8 images and their outlines, sampling `images` in proportion to `sample_weights`."""
    augmented_images, outlines = (
        np.empty((count, IMAGE_SIZE, IMAGE_SIZE), np.uint8),
        np.empty((count, OUTLINE_POINT_COUNT, 2)),
    )
    for sample, index in enumerate(rng.choice(len(images), count, p=sample_weights / sample_weights.sum())):
        image = pad_or_crop(images[index], rng) if rng.random() < 0.12 else images[index]
        augmented, outlines[sample] = augment_image(image, IMAGE_SIZE, rng)
        augmented_images[sample] = 255 * augmented + 0.5
    return augmented_images, outlines


def compute_stage_inputs(stage, images, outlines):
    """Return one row of inputs to `stage` for each of `outlines`, whose shape is (images, candidates, points, 2)."""
    inputs = torch.empty((*outlines.shape[:2], stage.n_inputs), dtype=torch.bfloat16)
    for index, (image, candidates) in enumerate(zip(images, outlines, strict=True)):
        scaled = image * np.float32(1 / 255)
        inputs[index] = torch.from_numpy(np.array([stage.run(scaled, outline)[0] for outline in candidates]))
    return inputs.flatten(0, 1)


def train_stages(
    mean_outline,
    initial_outline,
    images,
    true_outlines,
    rng,
    stage_specs=STAGE_SPECS,
    epochs=5,
    learning_rate=3e-3,
    dtype=torch.bfloat16,
):
    """Yield each stage's layers."""
    torch.manual_seed(0)
    current = np.broadcast_to(initial_outline, true_outlines.shape)
    fit_matrix = Stage(mean_outline, stage_specs[0][0]).fit

    def compute_frames(outlines):
        return (fit_matrix @ outlines)[..., :2, :]

    for view, rows, widths in stage_specs:
        # A stage overfits its training images, so the next one also starts from the errors of other images.
        errors = (current - true_outlines) @ np.linalg.inv(compute_frames(true_outlines))
        shuffled_errors = errors[rng.permutation(len(true_outlines))] * rng.uniform(
            0.7, 1.7, (len(true_outlines), 1, 1)
        )
        candidates = np.stack(
            [current, true_outlines + shuffled_errors.clip(-0.3, 0.3) @ compute_frames(true_outlines)], axis=1
        )
        inputs, frames = compute_stage_inputs(Stage(mean_outline, view), images, candidates), compute_frames(candidates)
        displacements = ((true_outlines[:, None] - candidates) @ np.linalg.inv(frames)).reshape(
            -1, OUTLINE_POINT_COUNT, 2
        )
        output_scale = 3 * float(np.median(np.abs(displacements)))
        loss_function = make_outline_loss(
            displacements / output_scale, (true_outlines[:, None] @ np.linalg.inv(frames)).reshape(displacements.shape)
        )
        network = StageNetwork(inputs, rows, (*widths, 2 * OUTLINE_POINT_COUNT), dtype).fit(
            inputs, loss_function, epochs, learning_rate
        )
        outputs = torch.cat([network(item) for item in inputs[::2].split(BATCH_SIZE)]).numpy()
        current = current + output_scale * outputs.reshape(true_outlines.shape) @ frames[:, 0]
        yield network.quantize_layers(output_scale)


def make_outline_loss(displacements, true_outlines):
    """Return a robust loss function that penalises errors along the true outline less than errors normal to it."""
    curves = true_outlines.reshape(len(true_outlines), 2, -1, 2)
    tangents = (np.roll(curves, -1, axis=2) - np.roll(curves, 1, axis=2)).reshape(true_outlines.shape)
    tangents /= np.linalg.norm(tangents, axis=2, keepdims=True) + 1e-9
    displacements, tangents = (
        torch.from_numpy(array.astype(np.float32)).transpose(1, 2).contiguous() for array in (displacements, tangents)
    )

    def compute_loss(outputs, rows):
        (x, y), (dx, dy) = (
            (outputs.view(-1, OUTLINE_POINT_COUNT, 2).transpose(1, 2) - displacements[rows]).unbind(1),
            tangents[rows].unbind(1),
        )
        return (x * x + y * y - 0.8 * (x * dx + y * dy) ** 2 + 0.02).sqrt().mean()

    return compute_loss


def get_named_arrays(stage, layers):
    return {f"{stage}.{i}.{item}": array for i, layer in enumerate(layers) for item, array in layer._asdict().items()}
