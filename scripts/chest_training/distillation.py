"""Trains the chest network to reproduce, from degraded images, what its teachers compute from clean ones."""

import torch
from torch import nn
from torch.nn import functional

from chest_training.label_loss import LabelLoss
from chest_training.loop import train_network
from chest_training.network import EMBEDDING_SIZE, ChestNetwork
from chest_training.teacher import CONVNEXT, DINO, TeacherSettings, train_teacher

# Each round trains new teachers, then continues the student for a number of steps.
ROUNDS = (
    ((TeacherSettings(DINO, 252, 900), TeacherSettings(CONVNEXT, 288, 800)), 2100),
    ((TeacherSettings(DINO, 252, 1000), *[TeacherSettings(CONVNEXT, 352, 700)] * 2), 2800),
)
LEARNING_RATE = 1.5e-3
LOGIT_WEIGHT, MAP_WEIGHT, LABEL_WEIGHT, INVARIANCE_WEIGHT = 0.5, 0.5, 0.4, 0.3


@torch.no_grad()
def compute_targets(teachers, images):
    """Return the teachers' mean logits and their standardised feature maps, each once per degraded view."""
    maps = [teacher(images).float() for teacher in teachers]
    logits = [teacher.head(values.mean(dim=(2, 3))).float() for teacher, values in zip(teachers, maps, strict=True)]
    standardized = functional.batch_norm(torch.cat(maps, dim=1), None, None, training=True)
    return (sum(logits) / len(logits)).repeat_interleave(2, 0), standardized.repeat_interleave(2, 0)


def compute_invariance_loss(embedding):
    """Compare the two views of each image, relative to the variance, so that shrinking `embedding` gains nothing."""
    return ((embedding[::2] - embedding[1::2]).square().mean(dim=0) / (embedding.var(dim=0) + 1e-3)).mean()


def train_student(run, name, student, teachers, step_count):
    """Return `student` after `step_count` more steps. Imitating feature maps keeps what the labels do not describe."""
    label_loss = LabelLoss(run)
    student.projector = nn.Conv2d(EMBEDDING_SIZE, sum(teacher.backbone.num_features for teacher in teachers), 1)
    student.to(run.device, memory_format=torch.channels_last)

    def compute_loss(views, labels, masks):
        # Mixed images are inputs that the teachers have not memorised. They have no labels.
        mixed_count = len(views) // 3
        mixed, others = views[:mixed_count], views[mixed_count : 2 * mixed_count]
        mixed.lerp_(others, torch.rand_like(mixed[:, :1, :1, :1]))
        target_logits, target_maps = compute_targets(teachers, views[:, :1])

        feature_map = student(views[:, 1:].flatten(0, 1)[:, None])
        embedding, predicted_maps = feature_map.float().mean(dim=(2, 3)), student.projector(feature_map).float()
        labels, masks = (tensor[mixed_count:].repeat_interleave(2, 0) for tensor in (labels, masks))
        return (
            functional.mse_loss(predicted_maps.mean(dim=(2, 3)), target_maps.mean(dim=(2, 3)))
            + MAP_WEIGHT * functional.mse_loss(predicted_maps, target_maps)
            + LOGIT_WEIGHT * functional.mse_loss(student.head(embedding).float(), target_logits)
            + LABEL_WEIGHT * label_loss(student, feature_map[2 * mixed_count :], labels, masks)
            + INVARIANCE_WEIGHT * compute_invariance_loss(embedding)
        )

    groups = [{"params": list(student.parameters()), "lr": LEARNING_RATE}]
    average = train_network(run, name, student, groups, compute_loss, step_count)
    del average.projector
    return average


def distil_network(run):
    """Run all `ROUNDS`, and return the chest network."""
    student = ChestNetwork(pretrained=True)
    student.head.bias.data.copy_(LabelLoss(run).prior_logits)
    for round_index, (teacher_settings, step_count) in enumerate(ROUNDS):
        teachers = [
            train_teacher(run, f"round-{round_index}-teacher-{index}", settings)
            for index, settings in enumerate(teacher_settings)
        ]
        student = train_student(run, f"round-{round_index}-student", student, teachers, step_count)
    return student
