"""The prepared crops, their labels and boxes, and random batches of them."""

import zipfile

import cv2
import numpy as np
import pandas as pd
import torch

from chest_training.augmentation import CROP_SIZE, FRAME_SIZE, MARGIN, change_quality, sample_geometry, warp_crop
from chest_training.network import FINDINGS, INPUT_SIZE, MAP_SIZE
from fastcxr.features.networks.layers import standardize_image

IDENTITY = np.eye(2, 3)


def encode_labels(table):
    """Return one column per output of the network. NaN marks an image that RSNA's radiologists did not classify."""
    findings = table["label"].str.get_dummies("|").reindex(columns=FINDINGS, fill_value=0)
    opacity = table["rsna_class"].map({"Normal": 0, "Lung Opacity": 1})
    return np.column_stack([findings, findings.any(axis=1), opacity]).astype(np.float32)


class PreparedCrops:
    """The contents of the directory that `prepare_crops` writes."""

    def __init__(self, directory):
        self.table = pd.read_csv(directory / "table.csv", low_memory=False)
        self.labels = encode_labels(self.table)
        self.encoded_crops = {}
        for path in sorted(directory.glob("crops-*.zip")):
            with zipfile.ZipFile(path) as archive:
                self.encoded_crops |= {int(name.partition(".")[0]): archive.read(name) for name in archive.namelist()}
        boxes = pd.read_csv(directory / "boxes.csv")
        self.boxes = {row: group.drop(columns="row").to_numpy() for row, group in boxes.groupby("row")}

    def get_rows(self, split):
        return np.flatnonzero(self.table["split"] == split)

    def decode_crop(self, row):
        return cv2.imdecode(np.frombuffer(self.encoded_crops[row], np.uint8), cv2.IMREAD_GRAYSCALE)

    def draw_box_mask(self, row):
        mask = np.zeros((CROP_SIZE, CROP_SIZE), np.uint8)
        for box in self.boxes.get(row, ()):
            left, top, right, bottom = np.clip(box * FRAME_SIZE + MARGIN, 0, None).round().astype(int)
            mask[top:bottom, left:right] = 255
        return mask

    def load_inputs(self, rows):
        """Return the network's inputs for `rows`, without augmentation."""
        images = [warp_crop(self.decode_crop(row), IDENTITY, INPUT_SIZE).astype(np.float32) for row in rows]
        return torch.from_numpy(np.stack(list(map(standardize_image, images))))[:, None]

    def compute_sampling_probabilities(self, rows):
        """Prefer rare findings. RSNA's Normal class is half of the images, and its text-mined findings are noise."""
        findings = self.labels[rows, : len(FINDINGS)]
        repeat_factors = np.sqrt(np.maximum(0.08 / findings.mean(axis=0), 1)).clip(max=3)
        weights = np.maximum((findings * repeat_factors).max(axis=1), 1)
        weights[(self.table["rsna_class"].iloc[rows] == "Normal").to_numpy()] *= 0.4
        return weights / weights.sum()

    def make_batch(self, rows, rng):
        """Return the views, labels and box masks of `rows`. Each row has one clean view, then two degraded ones."""
        views, masks = [], []
        for row in rows:
            geometry = sample_geometry(rng)
            image = warp_crop(self.decode_crop(row), geometry, INPUT_SIZE)
            images = [image.astype(np.float32), change_quality(image, rng), change_quality(image, rng)]
            views.append(list(map(standardize_image, images)))
            mask = warp_crop(self.draw_box_mask(row), geometry, INPUT_SIZE)
            masks.append(cv2.resize(mask, (MAP_SIZE, MAP_SIZE), interpolation=cv2.INTER_AREA))
        return np.array(views, np.float16), self.labels[rows], np.array(masks) / np.float32(255)


class TrainingBatches(torch.utils.data.Dataset):
    """Random batches of training rows. Each depends only on `seed` and its index, so a resumed run sees the same."""

    def __init__(self, crops, batch_size, seed):
        self.crops, self.batch_size, self.seed = crops, batch_size, seed
        self.rows = crops.get_rows("train")
        self.probabilities = crops.compute_sampling_probabilities(self.rows)

    def __getitem__(self, index):
        rng = np.random.default_rng([self.seed, index])
        return self.crops.make_batch(rng.choice(self.rows, self.batch_size, replace=False, p=self.probabilities), rng)
