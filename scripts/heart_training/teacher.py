"""A segmentation network that pseudo-labels images from other hospitals for the cascade. It is not shipped."""

from itertools import pairwise

import cv2
import numpy as np
import timm
import torch
from lung_training.augmentation import augment_image
from lung_training.teacher import make_conv_block
from torch import nn
from torch.nn import functional

from fastcxr import find_lungs
from fastcxr.anatomy.finder import fill_polygons, warp_affine
from heart_training.outlines import compute_mask_dice, compute_mask_ratio, trace_annotation

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
IMAGE_SIZE = 160
DECODER_WIDTHS = (96, 48, 24)
BATCH_SIZE = 12
STEP_COUNT = 850
VIEW_MARGINS = (0.06, 0.16)  # around the lungs' bounding box, as a fraction of its size
MIN_REGION_AREA = 100


class Teacher(nn.Module):
    """The first stages of an ImageNet network, and a decoder with skip connections."""

    def __init__(self, **backbone_options):
        super().__init__()
        backbone = timm.create_model(BACKBONE, pretrained=True, in_chans=1, **backbone_options)
        self.stem = nn.Sequential(backbone.conv_stem, backbone.bn1, backbone.blocks[0]).requires_grad_(False)
        self.down = nn.ModuleList(backbone.blocks[1:3])
        self.skips = nn.ModuleList(
            make_conv_block(a, b, size=1) for a, b in zip((64, 32), DECODER_WIDTHS[1:], strict=True)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(DECODER_WIDTHS))
        self.up = nn.ModuleList(make_conv_block(width, width) for width in DECODER_WIDTHS[1:])
        self.last = nn.Conv2d(DECODER_WIDTHS[-1], 3 * 4, 1)

    def forward(self, images):
        """Return the logits of the right lung, the left lung and the heart, at half the size."""
        x = (images - images.mean((1, 2), True)) / (images.std((1, 2), keepdim=True) + 1e-6)
        maps = [self.stem(x[:, None].contiguous(memory_format=torch.channels_last))]
        for block in self.down:
            maps.append(block(maps[-1]))
        x = maps.pop()
        for narrow, skip, block in zip(self.narrow, self.skips, self.up, strict=True):
            x = block(skip(maps.pop()) + functional.interpolate(narrow(x), scale_factor=2, mode="bilinear"))
        return functional.pixel_shuffle(self.last(x), 2)


def create_teacher(**backbone_options):
    torch.manual_seed(0)
    return Teacher(**backbone_options).to(memory_format=torch.channels_last)


def train_teacher(network, images, rng, steps=STEP_COUNT):
    network.train()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        indices = rng.integers(len(images), size=BATCH_SIZE)
        batch = [augment_image(images[index], IMAGE_SIZE, rng, mirror_probability=0) for index in indices]
        labels = np.stack([fill_polygons(annotation.reshape(3, -1, 2), IMAGE_SIZE) for _, annotation in batch])
        masks = np.stack([labels == label for label in (1, 2, 3)], axis=1).astype(np.float32)
        targets = functional.avg_pool2d(torch.from_numpy(masks), 2)
        logits = network(torch.from_numpy(np.stack([pixels for pixels, _ in batch])))
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


@torch.no_grad()
def predict_annotation(network, pixels):
    """Return the annotation of `pixels`, the heart Dice between two views, and the difference of their ratios.

    The annotation is None if the lung finder is not confident, or if a region is missing.
    """
    lungs = find_lungs(pixels)
    if not lungs.sure:
        return None, 0.0, 1.0
    low, high = np.reshape(lungs.box, (2, 2))
    maps = []
    frames = []
    for margin in VIEW_MARGINS:
        start = np.maximum(low - margin * (high - low), 0)
        stop = np.minimum(high + margin * (high - low) * [1, 1.5], pixels.shape[::-1])
        frames.append(np.c_[np.diag(stop - start), start])
    views = np.stack([warp_affine(pixels, frame, IMAGE_SIZE, stretch=True) for frame in frames])
    for frame, probabilities in zip(frames, network(torch.from_numpy(views)).sigmoid().numpy(), strict=True):
        scale = IMAGE_SIZE / 2 / frame.diagonal()
        inverse_frame = np.c_[np.diag(scale * pixels.shape[::-1]), -scale * frame[:, 2]]
        maps.append([keep_largest_region(warp_affine(item, inverse_frame, pixels.shape)) for item in probabilities])
    masks, mean_maps = np.array(maps) > 0.5, np.mean(maps, axis=0)
    if min(masks.sum(axis=(2, 3)).min(), (mean_maps > 0.5).sum(axis=(1, 2)).min()) < MIN_REGION_AREA:
        return None, 0.0, 1.0
    ratios = [compute_mask_ratio(heart, right | left) for right, left, heart in masks]
    return trace_annotation(mean_maps), compute_mask_dice(*masks[:, 2]), float(np.ptp(ratios))


def keep_largest_region(probability):
    """Set `probability` to zero in all but the largest of the regions where it exceeds 0.5."""
    region_count, labels = cv2.connectedComponents((probability > 0.5).astype(np.uint8))
    if region_count > 2:
        largest_label = np.bincount(labels.ravel())[1:].argmax() + 1
        probability[(labels > 0) & (labels != largest_label)] = 0
    return probability
