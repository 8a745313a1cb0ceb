"""The supervised loss of the teachers and the student."""

import numpy as np
import torch
from torch.nn import functional

DROPOUT, BOX_WEIGHT = 0.1, 0.5


class LabelLoss:
    """Cross-entropy on the known labels, and on RSNA's boxes of the images that have a class."""

    def __init__(self, run):
        rows = run.crops.get_rows("train")
        prevalence = run.crops.compute_sampling_probabilities(rows) @ np.nan_to_num(run.crops.labels[rows])
        prevalence = torch.tensor(prevalence, dtype=torch.float32, device=run.device)
        # The mean AUC weights all findings equally, so rare ones get more of the gradient.
        self.positive_weights = ((1 - prevalence) / prevalence).sqrt()
        self.prior_logits = prevalence.logit() / 2  # the best constant prediction under those weights

    def __call__(self, network, feature_map, labels, masks):
        logits = network.head(functional.dropout(feature_map.mean(dim=(2, 3)), DROPOUT)).float()
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.nan_to_num(), pos_weight=self.positive_weights, reduction="none"
        )
        box_logits = network.box_head(feature_map)[:, 0].float()
        box_losses = functional.binary_cross_entropy_with_logits(box_logits, masks, reduction="none").mean(dim=(1, 2))
        return (losses * labels.isfinite()).mean() + BOX_WEIGHT * (box_losses * labels[:, -1].isfinite()).mean()
