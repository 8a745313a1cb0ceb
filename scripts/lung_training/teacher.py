"""A small U-Net that pseudo-labels NIH's images, to give the cascade thousands of adult outlines. It is not shipped."""

from itertools import pairwise

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fastcxr.anatomy.finder import fill_polygons, warp_affine
from lung_training.augmentation import augment_image
from lung_training.outlines import compute_dice, trace_outline

IMAGE_SIZE = 128
WIDTHS = (16, 32, 64, 96, 96)
BATCH_SIZE = 16
STEP_COUNT = 5000


def make_conv_block(inputs, outputs, stride=1, size=3):
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = list(pairwise(WIDTHS))
        self.down = nn.ModuleList([make_conv_block(1, WIDTHS[0], 2, 6)])
        self.down += [nn.Sequential(make_conv_block(a, b, 2), make_conv_block(b, b)) for a, b in pairs]
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairs[::-1])
        self.up = nn.ModuleList(make_conv_block(a, a) for a, _ in pairs[::-1])
        self.last = nn.Conv2d(WIDTHS[0], 2, 3, padding=1)

    def forward(self, images):
        """Return the logits of each lung, at half the size."""
        x = (images - images.mean((1, 2), True)) / (images.std((1, 2), keepdim=True) + 1e-6)
        x, skips = x[:, None].contiguous(memory_format=torch.channels_last), []
        with torch.autocast("cpu", torch.bfloat16):
            for block in self.down:
                skips.append(x := block(x))
            for narrow, block, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
                x = block(skip + functional.interpolate(narrow(x), scale_factor=2))
            return self.last(x).float()


def create_teacher():
    torch.manual_seed(0)
    return UNet().to(memory_format=torch.channels_last)


def train_teacher(network, images, rng, learning_rate, steps=STEP_COUNT):
    network.train()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, total_steps=steps, pct_start=0.1)
    sample_weights = np.array([8.0 if image.is_adult else 1.0 for image in images])
    for _ in range(steps):
        batch = [
            augment_image(images[i], IMAGE_SIZE, rng)
            for i in rng.choice(len(images), BATCH_SIZE, p=sample_weights / sample_weights.sum())
        ]
        masks = torch.from_numpy(
            np.stack([fill_polygons(outline.reshape(2, -1, 2), IMAGE_SIZE) for _, outline in batch])
        )
        targets = functional.avg_pool2d(torch.stack([masks == 1, masks == 2], 1).float(), 2)
        logits = network(torch.from_numpy(np.stack([pixels for pixels, _ in batch])))
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


@torch.no_grad()
def predict_outline(network, pixels):
    """Return the outline of `pixels`, and its lowest Dice coefficient with the masks of the individual views."""
    height, width = pixels.shape
    frames = [np.array([[width, 0, 0], [0, height, 0.0]])]
    initial_mask = _predict_lung_maps(network, pixels, frames)[0].max(axis=0) > 0.5
    if initial_mask.sum() < 100:
        return None, 0.0
    left, top, box_width, box_height = cv2.boundingRect(initial_mask.astype(np.uint8))
    for margin in (0.08, 0.18):
        x, y = max(0, left - margin * box_width), max(0, top - margin * box_height)
        right, bottom = min(width, left + (1 + margin) * box_width), min(height, top + (1 + 1.5 * margin) * box_height)
        frames.append(np.array([[right - x, 0, x], [0, bottom - y, y]]))
    maps = _predict_lung_maps(network, pixels, frames[1:])
    mean = maps.mean(axis=0)
    mask = np.where(mean.max(axis=0) > 0.5, mean.argmax(axis=0) + 1, 0)
    if min((mask == 1).sum(), (mask == 2).sum()) < 100:
        return None, 0.0
    outline = trace_outline(mask)
    return outline, min(compute_dice(outline, view) for view in [initial_mask, *(maps.max(axis=1) > 0.5)])


def _predict_lung_maps(network, pixels, frames):
    """Return each lung's probability map, in image coordinates, for the view through each of `frames`."""
    views = np.stack([warp_affine(pixels, frame, IMAGE_SIZE, stretch=True) for frame in frames])
    maps = []
    for frame, lungs in zip(frames, network(torch.from_numpy(views)).sigmoid().numpy(), strict=True):
        scale = IMAGE_SIZE / 2 / frame.diagonal()
        inverse_frame = np.c_[np.diag(scale * pixels.shape[::-1]), -scale * frame[:, 2]]
        maps.append([warp_affine(lung, inverse_frame, pixels.shape) for lung in lungs])
    return np.array(maps)
