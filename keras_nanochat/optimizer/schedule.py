"""The learning rate, momentum and weight decay as functions of the step."""

import math

from keras import ops

from keras_nanochat.backends import Tensor
from keras_nanochat.config.recipe import Schedule

INITIAL_MOMENTUM = 0.85
# EMA-Nesterov (arXiv:2605.25395). modded-nanogpt's pull request 308 looks ahead in steps 500 to
# 2,400 of 3,125, with an average over 100 steps. These are the same fractions of a run.
LOOKAHEAD_START, LOOKAHEAD_END, LOOKAHEAD_HORIZON = 0.16, 0.77, 0.032


def compute_hyperparameters(
    schedule: Schedule, step: Tensor, warmdown_power: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the learning rate multiplier and Muon's momentum and decay at `step`, from 0."""
    step = ops.minimum(ops.cast(step, "float32"), schedule.steps)
    warmdown_fraction = ops.minimum(
        (schedule.steps - step) / ops.maximum(schedule.warmdown_steps, 1e-9), 1.0
    )
    # A power of 1.2 is the "PowerCool" schedule of modded-nanogpt's pull requests 291 and 321.
    rate_fraction = warmdown_fraction if warmdown_power == 1 else warmdown_fraction**warmdown_power
    multiplier = ops.where(
        step < schedule.warmup_steps,
        (step + 1) / ops.maximum(schedule.warmup_steps, 1),
        _interpolate_linearly(schedule.final_lr_frac, 1.0, rate_fraction),
    )
    warmup_fraction = step / ops.maximum(schedule.momentum_warmup_steps, 1)
    momentum = ops.where(
        step < schedule.momentum_warmup_steps,
        _interpolate_linearly(INITIAL_MOMENTUM, schedule.peak_momentum, warmup_fraction),
        _interpolate_linearly(schedule.final_momentum, schedule.peak_momentum, warmdown_fraction),
    )
    decay = schedule.weight_decay * 0.5 * (1 + ops.cos(math.pi * step / schedule.steps))
    return multiplier, momentum, decay


def is_lookahead_step(schedule: Schedule, step: Tensor) -> Tensor:
    """Returns whether the gradient of `step` is taken at weights that were moved ahead."""
    fraction = ops.cast(step, "float32") / schedule.steps
    return ops.logical_and(fraction >= LOOKAHEAD_START, fraction < LOOKAHEAD_END)


def compute_lookahead_rate(schedule: Schedule) -> Tensor:
    """Returns the weight of the latest update in the average that the lookahead follows."""
    return 1 / ops.maximum(LOOKAHEAD_HORIZON * schedule.steps, 1.0)


def _interpolate_linearly(start: Tensor, end: Tensor, fraction: Tensor) -> Tensor:
    return start + (end - start) * fraction
