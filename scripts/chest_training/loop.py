"""Trains one network for a given number of steps, and resumes from its checkpoint."""

import copy
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from chest_training.dataset import PreparedCrops, TrainingBatches
from chest_training.network import FINDINGS

WEIGHT_DECAY, MAX_GRADIENT_NORM = 0.05, 1.0
AVERAGE_DECAY = 0.995  # per step, of the moving average of the weights, which is the result
WARMUP_END, DECAY_START = 0.06, 0.2  # fractions of the steps
CHECKPOINT_COUNT, VALIDATION_BATCH_SIZE = 4, 32


@dataclass(frozen=True)
class TrainingRun:
    """What the teachers and the student share. `step_factor` multiplies every number of steps."""

    crops: PreparedCrops
    checkpoint_directory: Path
    device: torch.device
    batch_size: int
    step_factor: float
    worker_count: int


def compute_rate_factor(progress):
    return min(progress / WARMUP_END + 0.02, 1, (1 - progress) / (1 - DECAY_START) + 0.005)


@torch.no_grad()
def format_validation_scores(network, crops):
    rows = crops.get_rows("validation")
    device = network.head.weight.device
    batches = (
        crops.load_inputs(batch).to(device)
        for batch in np.array_split(rows, math.ceil(len(rows) / VALIDATION_BATCH_SIZE))
    )
    logits = torch.cat([network.head(network(images).mean(dim=(2, 3))) for images in batches]).cpu().numpy()
    aucs = [roc_auc_score(crops.labels[rows, column], logits[:, column]) for column in range(len(FINDINGS))]
    return f"validation AUC {np.mean(aucs):.4f} ({' '.join(f'{auc:.2f}' for auc in aucs)})"


@torch.no_grad()
def update_average(average, network, step):
    decay = min(AVERAGE_DECAY, (1 + step) / (10 + step))
    for averaged, current in zip(average.state_dict().values(), network.state_dict().values(), strict=True):
        if averaged.is_floating_point():
            averaged.lerp_(current, 1 - decay)


def train_network(run, name, network, parameter_groups, compute_loss, step_count):
    """Minimise `compute_loss(views, labels, masks)`, and return the moving average of `network`."""
    step_count = math.ceil(run.step_factor * step_count)
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=WEIGHT_DECAY, betas=(0.9, 0.99), fused=True)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    average = copy.deepcopy(network).eval()
    stateful = {"network": network, "average": average, "optimizer": optimizer}
    checkpoint_path, first_step = run.checkpoint_directory / f"{name}.pt", 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=run.device)
        first_step = checkpoint["step"]
        for key, item in stateful.items():
            item.load_state_dict(checkpoint[key])

    batches = TrainingBatches(run.crops, run.batch_size, seed=zlib.crc32(name.encode()))
    steps, is_gpu = range(first_step, step_count), run.device.type == "cuda"
    loader = torch.utils.data.DataLoader(batches, None, sampler=steps, num_workers=run.worker_count, pin_memory=is_gpu)
    network.train()
    for step, batch in zip(steps, loader, strict=True):
        for group, rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = rate * compute_rate_factor(step / step_count)
        with torch.autocast(run.device.type, torch.bfloat16, enabled=is_gpu):
            loss = compute_loss(*(tensor.to(run.device, non_blocking=True).float() for tensor in batch))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        update_average(average, network, step)
        if (step + 1) * CHECKPOINT_COUNT // step_count > step * CHECKPOINT_COUNT // step_count:
            temporary_path = checkpoint_path.with_suffix(".partial")
            torch.save({"step": step + 1, **{key: item.state_dict() for key, item in stateful.items()}}, temporary_path)
            temporary_path.replace(checkpoint_path)
            scores = format_validation_scores(average, run.crops)
            print(f"{name}, step {step + 1} of {step_count}: loss {loss.item():.3f}, {scores}", flush=True)
    return average
