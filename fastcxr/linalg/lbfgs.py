"""L-BFGS for millions of float32 parameters.

SciPy's implementation uses float64 and makes dozens of passes over its history, which would cost more than an
autoencoder's matrix products. Here the two-loop recursion runs on the inner products of the history, so each step reads
the history only twice.
"""

from collections.abc import Callable

import numpy as np

from fastcxr import kernels
from fastcxr._utils.typing import Floats
from fastcxr.kernels.device import DeviceArray, get_namespace

_HISTORY_SIZE = 3
_BLOCK_VALUES = 2**14  # small enough to stay in the CPU cache across consecutive operations
_SUFFICIENT_DECREASE = 1e-4


def minimize_lbfgs(
    loss_and_gradient: Callable[[DeviceArray, DeviceArray], float], point: DeviceArray, max_evaluations: int
) -> list[float]:
    """Minimise the loss, updating `point` in place, and return the loss of each accepted step.

    `loss_and_gradient(point, gradient)` returns the loss and fills `gradient`. It is called at most `max_evaluations`
    times.
    """
    xp = get_namespace(point)
    # The rows are the steps, then the gradient differences, then the current gradient.
    history = xp.zeros((2 * _HISTORY_SIZE + 1, len(point)), dtype=point.dtype)
    gradient, trial_point, inner_products = history[-1], xp.empty_like(point), np.zeros((len(history),) * 2)
    losses = [loss_and_gradient(point, gradient)]
    inner_products[-1, -1] = float(gradient @ gradient)
    used_slots: list[int] = []
    block_size = _BLOCK_VALUES if xp is np else len(point)
    blocks = [slice(start, start + block_size) for start in range(0, len(point), block_size)]
    remaining_evaluations = max_evaluations - 1
    while remaining_evaluations and inner_products[-1, -1] > 1e-24:
        free_slots = [index for index in range(_HISTORY_SIZE) if index not in used_slots]
        slot = free_slots[0] if free_slots else used_slots[0]
        weights = _compute_direction(inner_products, used_slots)
        step, change = history[slot], history[_HISTORY_SIZE + slot]
        device_weights = xp.asarray(weights, dtype=point.dtype)
        for block in blocks:
            step[block] = device_weights @ history[:, block]
            xp.add(point[block], step[block], out=trial_point[block])
        while remaining_evaluations:
            remaining_evaluations -= 1
            loss = loss_and_gradient(trial_point, change)
            if loss <= losses[-1] + _SUFFICIENT_DECREASE * weights @ inner_products[-1]:
                break
            step *= 0.25
            weights *= 0.25
            xp.add(point, step, out=trial_point)
        else:
            break
        losses.append(loss)
        for block in blocks:
            point[block] = trial_point[block]
            change[block] -= gradient[block]
            gradient[block] += change[block]
        gradient_products = np.array(kernels.project(history, gradient[None])[:, 0].tolist())
        _update_inner_products(inner_products, slot, weights, gradient_products)
        used_slots = [index for index in used_slots if index != slot]
        if inner_products[slot, _HISTORY_SIZE + slot] > 0:  # the curvature condition
            used_slots.append(slot)
    return losses


def _update_inner_products(inner_products: Floats, slot: int, weights: Floats, gradient_products: Floats) -> None:
    """Update `inner_products` in place after a step that was stored in `slot`.

    `gradient_products` holds the product of each history row with the new gradient. The other products follow from it:
    the step is `weights` times the old rows, and the gradient difference is the new gradient minus the old one.
    """
    change_row = _HISTORY_SIZE + slot
    old_gradient_products = inner_products[-1].copy()
    step_products = weights @ inner_products
    old_gradient_products[slot] = step_products[-1]
    old_gradient_products[change_row] = gradient_products[-1] - gradient_products[change_row] - inner_products[-1, -1]
    step_products[slot] = step_products @ weights
    for row, products in (
        (slot, step_products),
        (change_row, gradient_products - old_gradient_products),
        (-1, gradient_products),
    ):
        inner_products[row] = inner_products[:, row] = products


def _compute_direction(inner_products: Floats, used_slots: list[int]) -> Floats:
    """Return the L-BFGS search direction, as weights of the history rows."""
    weights, alphas = np.zeros(len(inner_products)), {}
    weights[-1] = -1
    for slot in reversed(used_slots):
        alphas[slot] = weights @ inner_products[slot] / inner_products[slot, _HISTORY_SIZE + slot]
        weights[_HISTORY_SIZE + slot] -= alphas[slot]
    if used_slots:
        change_row = _HISTORY_SIZE + used_slots[-1]
        weights *= inner_products[used_slots[-1], change_row] / inner_products[change_row, change_row]
    else:
        weights *= inner_products[-1, -1] ** -0.5
    for slot in used_slots:
        weights[slot] += (
            alphas[slot] - weights @ inner_products[_HISTORY_SIZE + slot] / inner_products[slot, _HISTORY_SIZE + slot]
        )
    return weights
