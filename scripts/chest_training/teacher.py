"""Large pretrained networks, fine-tuned on the labels. They generalise better than the chest network can alone."""

from dataclasses import dataclass

import numpy as np
import timm
import torch
from torch import nn
from torch.nn import functional

from chest_training.label_loss import LabelLoss
from chest_training.loop import train_network
from chest_training.network import MAP_SIZE, OUTPUT_NAMES

DINO, CONVNEXT = "vit_small_patch14_dinov2.lvd142m", "convnext_tiny.in12k_ft_in1k"
LEARNING_RATES, HEAD_LEARNING_RATE = {DINO: 1e-4, CONVNEXT: 2.5e-4}, 1e-3
DEPTH_GROUP_COUNT, DEPTH_RATE_DECAY = 12, 0.88  # earlier layers learn more slowly


@dataclass(frozen=True)
class TeacherSettings:
    backbone: str
    input_size: int
    step_count: int


class Teacher(nn.Module):
    """Returns a feature map of the same height and width as the chest network's."""

    def __init__(self, settings):
        super().__init__()
        self.input_size, self.is_transformer = settings.input_size, settings.backbone == DINO
        options = (
            {"img_size": self.input_size, "drop_path_rate": 0.1} if self.is_transformer else {"drop_path_rate": 0.2}
        )
        self.backbone = timm.create_model(settings.backbone, pretrained=True, in_chans=1, num_classes=0, **options)
        self.head = nn.Linear(self.backbone.num_features, len(OUTPUT_NAMES))
        self.box_head = nn.Conv2d(self.backbone.num_features, 1, 1)

    def forward(self, images):
        features = self.backbone.forward_features(functional.interpolate(images, self.input_size, mode="bilinear"))
        if self.is_transformer:
            features = features[:, 1:].mT.unflatten(2, self.backbone.patch_embed.grid_size)  # without the class token
        else:
            features = self.backbone.head.norm(features)
        return functional.interpolate(features, MAP_SIZE, mode="bilinear")


def train_teacher(run, name, settings):
    """Return the teacher of `settings`, fine-tuned on images between the clean and the degraded view."""
    teacher, label_loss = Teacher(settings).to(run.device, memory_format=torch.channels_last), LabelLoss(run)
    teacher.head.weight.data.zero_()
    teacher.head.bias.data.copy_(label_loss.prior_logits)
    teacher.box_head.weight.data.zero_()
    teacher.box_head.bias.data.fill_(-3)

    groups = [{"params": [*teacher.head.parameters(), *teacher.box_head.parameters()], "lr": HEAD_LEARNING_RATE}]
    parameters = list(teacher.backbone.parameters())
    for distance, indices in enumerate(reversed(np.array_split(range(len(parameters)), DEPTH_GROUP_COUNT))):
        rate = LEARNING_RATES[settings.backbone] * DEPTH_RATE_DECAY**distance
        groups.append({"params": [parameters[index] for index in indices], "lr": rate})

    def compute_loss(views, labels, masks):
        images = torch.lerp(views[:, :1], views[:, 1:2], torch.rand_like(views[:, :1, :1, :1]))
        return label_loss(teacher, teacher(images), labels, masks)

    return train_network(run, name, teacher, groups, compute_loss, settings.step_count)
