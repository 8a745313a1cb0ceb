"""Fits the view classifier, and folds its thresholds into its biases."""

import numpy as np
import torch
from lung_training.stages import StageNetwork
from torch.nn import functional

from fastcxr.anatomy.view import REJECTION_STATUSES, SCORE_COUNT
from fastcxr.kernels.internal import OUTLINE_POINT_COUNT
from view_training.examples import FAMILIES
from view_training.features import CLASSIFIER_VIEW

REGION_DROPOUT, LABEL_SMOOTHING = 0.4, 0.02
# Log-odds at which about 0.2 % of held-out frontal images are rejected, and 0.2 % are reported as mirrored.
FRONTAL_THRESHOLD, MIRRORED_THRESHOLD = 0.5, 2.0
OTHER_VIEW_MARGIN = 2.0  # the logit of a more specific cause must exceed that of "other_view" by this much
GRID_SIZE = CLASSIFIER_VIEW[2] // CLASSIFIER_VIEW[4]
_SHAPE_LENGTH = 2 * OUTLINE_POINT_COUNT


class ViewNetwork(StageNetwork):
    """A stage with dropout of whole regions, so that no single region, such as an opaque lung, decides the result."""

    def forward(self, inputs):
        features, shape = inputs[:, :-_SHAPE_LENGTH].float() - self.centre, inputs[:, -_SHAPE_LENGTH:].float()
        if self.training:
            is_kept = torch.rand(len(inputs), GRID_SIZE // 2, 1, GRID_SIZE // 2, 1) > REGION_DROPOUT
            regions = features.view(len(inputs), GRID_SIZE // 2, 2, GRID_SIZE // 2, -1)
            features = (regions * (is_kept / (1 - REGION_DROPOUT))).flatten(1)
            shape = shape * (torch.rand(len(inputs), 1) > 0.5) * 2
        hidden = functional.dropout((self.linears[0](features) + self.biases[0]).relu(), 0.2, self.training)
        hidden = (self.linears[1](torch.cat([hidden, shape], 1)) + self.biases[1]).relu()
        return self.linears[2](hidden) + self.biases[2]


def train_classifier(examples_by_family):
    """Return the network that is fitted on the `Examples` of each family."""
    torch.manual_seed(0)
    statuses = np.concatenate([[FAMILIES[name].status] * len(item.inputs) for name, item in examples_by_family.items()])
    inputs = torch.from_numpy(np.concatenate([item.inputs for item in examples_by_family.values()]))
    is_frontal = torch.from_numpy(statuses == "frontal").float()
    is_mirrored = (torch.arange(len(inputs)) % 2).float()
    causes = torch.tensor([REJECTION_STATUSES.index(status) if status != "frontal" else -100 for status in statuses])

    def compute_loss(outputs, rows):
        # Label smoothing bounds the log-odds, which keeps unfamiliar images between the two classes.
        frontal_targets = is_frontal[rows] * (1 - 2 * LABEL_SMOOTHING) + LABEL_SMOOTHING
        frontal_loss = functional.binary_cross_entropy_with_logits(outputs[:, 0], frontal_targets)
        mirror_loss = functional.binary_cross_entropy_with_logits(outputs[:, 1], is_mirrored[rows], is_frontal[rows])
        cause_loss = functional.cross_entropy(outputs[:, 2:SCORE_COUNT], causes[rows], reduction="sum") / len(rows)
        return frontal_loss + mirror_loss + 0.3 * cause_loss

    return ViewNetwork(inputs, 1, (128, 64, 64)).fit(inputs, compute_loss, epochs=8, learning_rate=3e-3).eval()


def quantize_classifier(network):
    """Return the layers of `network`, with outputs that are compared with 0."""
    layers = network.quantize_layers()
    layers[-1].biases[0, :3] -= (FRONTAL_THRESHOLD, MIRRORED_THRESHOLD, -OTHER_VIEW_MARGIN)
    return layers
