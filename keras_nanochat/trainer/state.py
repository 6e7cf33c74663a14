"""The state that training keeps between steps, and the type of the model that holds it."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import keras

from keras_nanochat.backends.common import CallRegion
from keras_nanochat.config.execution import ExecutionPlan
from keras_nanochat.language_model import LanguageModel
from keras_nanochat.trainer.dispatcher import StepDispatcher
from keras_nanochat.trainer.objective import Objective
from keras_nanochat.trainer.planner import ExecutionPlanner

INITIAL_SCALE, MIN_SCALE, MAX_SCALE = 2.0**24, 2.0**-8, 2.0**32
GROWTH_INTERVAL_STEPS = 200  # so at most one step in 200 is repeated once the scale has settled


@dataclasses.dataclass
class LossScaler:
    """Dynamic loss scaling, which keeps float16 gradients from underflowing.

    A step whose gradients overflow changes no variable, and is repeated at half the scale. So no
    batch is lost, and the scale can start high. Checkpoints store the fields.
    """

    scale: float = INITIAL_SCALE  # the multiplier of the loss, a power of 2
    finite_steps: int = 0  # the number of steps since the scale last changed

    def record_finite_step(self, scale: float) -> None:
        """Records a step that did not overflow at `scale`, and selects the next step's scale."""
        self.finite_steps = self.finite_steps + 1 if scale == self.scale else 1
        self.scale = scale
        if self.finite_steps >= GROWTH_INTERVAL_STEPS:
            self.scale, self.finite_steps = min(2 * scale, MAX_SCALE), 0


@dataclasses.dataclass
class TrainerState:
    """The state that training keeps between calls. `compile` resets it."""

    objective: Objective
    call_region: CallRegion
    loss_scaler: LossScaler | None  # used only in float16; None if auto_scale_loss=False
    has_constant_schedule: bool = False  # whether `train_on_batch` started the active schedule
    dispatcher: StepDispatcher | None = None  # set during `fit`


class TrainableModel(LanguageModel, Protocol):
    """The members of `NanochatCausalLM` that training uses."""

    planner: ExecutionPlanner
    trainer_state: TrainerState
    _build_dataset: Callable  # as `fit.build_dataset`; a converted model has its own
    _prepare_fit: Callable  # as `fit.prepare_fit`
    # The attributes below are Keras's.
    compiled: bool
    stop_training: bool
    optimizer: keras.Optimizer
    metrics: list[keras.Metric]
    trainable_weights: list[keras.Variable]
    history: keras.callbacks.History
    train_function: Callable | None
    test_function: Callable | None
    get_metrics_result: Callable[[], dict]

    def get_execution_plan(self, shape: tuple[int, int], training: bool = True) -> ExecutionPlan:
        """Returns the plan for a global batch of `shape`."""


def get_active_loss_scaler(lm: TrainableModel) -> LossScaler | None:
    """Returns the loss scaler if `lm` trains in float16."""
    scaler = lm.trainer_state.loss_scaler
    return scaler if scaler and lm.planner.select_dtype()[0] == "float16" else None
