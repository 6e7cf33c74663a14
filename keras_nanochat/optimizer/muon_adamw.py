"""Upstream's optimizer: Muon for the transformer layers' kernels, and AdamW for other weights."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_nanochat import backends
from keras_nanochat.backends import Tensor, keras_compat
from keras_nanochat.config.recipe import Recipe, Schedule, UpdateOptions
from keras_nanochat.optimizer import muon
from keras_nanochat.optimizer.parameter_groups import (
    FALLBACK_GROUP,
    HEAD_GROUP,
    ParameterGroup,
    find_parameter_group,
)
from keras_nanochat.optimizer.schedule import (
    compute_hyperparameters,
    compute_lookahead_rate,
    is_lookahead_step,
)
from keras_nanochat.utils.logging import logger

ADAM_EPSILON = 1e-10


def _is_transposed(kernel: keras.Variable) -> bool:
    """Returns whether `kernel` is `[out, in]`, as the weights of a converted PyTorch module are."""
    return kernel.ndim == 2 and getattr(kernel, "is_transposed", False)


def _compute_transposed(momenta: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    directions, variances = muon.compute_direction(momenta.mT, variances.mT)
    return directions.mT, variances.mT


@keras.saving.register_keras_serializable(package="keras_nanochat")
class MuonAdamW(keras.optimizers.Optimizer):
    """Muon for the transformer layers' kernels, and AdamW for embeddings, the head and scalars.

    The schedule is stored in variables, so checkpoints include it and a new one needs no compile.

    Args:
        learning_rate: A multiplier for the scheduled learning rates of all groups.
        schedule: A fixed `Schedule`. Without one, each `NanochatCausalLM.fit` starts a schedule
            for its own total steps and batch size.
        parameter_groups: `ParameterGroup`s that are matched, in order, before the default groups.
            A weight that no group matches gets AdamW at the head's learning rate, without decay.
        update_options: Values of `lookahead`, `warmdown_power`, `adamw_warmdown_scale` and
            `head_beta_2`, as in `Recipe`. Defaults to those of the model's recipe.
        **kwargs: The arguments of `keras.optimizers.Optimizer`, except `weight_decay`.

    Example:
    ```python
    lm = kn.from_preset()
    lm.compile(kn.MuonAdamW(learning_rate=0.5, schedule=kn.Schedule(steps=100, warmup_steps=10)))
    ```
    """

    def __init__(
        self,
        learning_rate: Any = 1.0,
        schedule: Schedule | Mapping | None = None,
        parameter_groups: Sequence[ParameterGroup | Mapping] = (),
        update_options: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("weight_decay", None) is not None:
            raise ValueError(
                "MuonAdamW's groups have different weight decays. Set Muon's with "
                "`Recipe(weight_decay=...)` or `schedule=Schedule(weight_decay=...)`."
            )
        super().__init__(learning_rate, **{"name": "muon_adamw", **kwargs})
        if isinstance(schedule, Mapping):
            schedule = Schedule(**schedule)
        self.fixed_schedule = None if schedule is None else schedule._asdict()
        self.parameter_groups = [
            group if isinstance(group, ParameterGroup) else ParameterGroup(**group)
            for group in parameter_groups
        ]
        self._follows_recipe = update_options is None
        self.update_options = UpdateOptions(**(update_options or {}))
        self.matmul_dtype = "float32"
        self._schedule_values = self.add_variable(
            (len(Schedule._fields),), dtype="float32", name="schedule"
        )
        self._first_iteration = self.add_variable((), dtype="int32", name="first_iteration")
        self.start(schedule or Schedule())

    def inherit_recipe(self, recipe: Recipe) -> None:
        """Takes the update options of `recipe`, unless they were given or training has begun."""
        if self._follows_recipe and not self.built:
            self.update_options = recipe.get_update_options()

    def start(self, schedule: Schedule, step: int = 0, matmul_dtype: str | None = None) -> None:
        """Starts a schedule, and keeps the moments of earlier steps.

        Args:
            schedule: The `Schedule` to follow.
            step: The index of the next step in `schedule`.
            matmul_dtype: The dtype of Muon's matmuls, or None to keep the current one.
        """
        self.matmul_dtype = matmul_dtype or self.matmul_dtype
        self._schedule_values.assign([float(value) for value in schedule])
        self._first_iteration.assign(self.iterations - step)

    @property
    def traceable(self) -> bool:
        """Whether torch can compile the update. Keras branches on the step for these options."""
        return not (self.gradient_accumulation_steps or self.ema_overwrite_frequency)

    @property
    def schedule(self) -> Schedule:
        """The active schedule."""
        return Schedule(*self._schedule_values.numpy().tolist())

    @property
    def step(self) -> Tensor:
        """The number of completed steps of the active schedule."""
        return self.iterations - self._first_iteration

    def hyperparameters(self, schedule: Schedule, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Computes the hyperparameters of a step. Override it for a custom schedule.

        Args:
            schedule: The active `Schedule`, with scalar tensors as fields.
            step: The index of the step, from 0.

        Returns:
            The learning rate multiplier, Muon's momentum and Muon's weight decay.
        """
        return compute_hyperparameters(schedule, step, self.update_options.warmdown_power)

    def compute_matrix_learning_rate(self) -> Tensor:
        """Returns Muon's learning rate for the next step, including `learning_rate`."""
        schedule = Schedule(*ops.unstack(self._schedule_values.value))
        multiplier = self.hyperparameters(schedule, self.step)[0]
        return multiplier * ops.cast(self.learning_rate, "float32") * schedule.matrix_lr

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        groups = [find_parameter_group(v.path, v.shape, self.parameter_groups) for v in variables]
        for group in self.parameter_groups:
            if group not in groups:
                raise ValueError(
                    f"The parameter group with pattern={group.pattern!r} gets no trainable weight. "
                    "Check the paths in `lm.trainable_weights`, and the order of the groups."
                )
        if paths := [v.path for v, g in zip(variables, groups, strict=True) if g is FALLBACK_GROUP]:
            logger.info(
                f"No parameter group matches {len(paths)} weights, such as {paths[0]!r}, so they "
                "get AdamW at unembedding_lr without decay. Set `parameter_groups` to change that."
            )
        super().build(variables)
        head_group = dataclasses.replace(HEAD_GROUP, beta_2=self.update_options.head_beta_2)
        self._groups = [head_group if group is HEAD_GROUP else group for group in groups]
        self._first_moments, self._second_moments = [], []
        self._average_updates = []
        for variable, group in zip(variables, groups, strict=True):
            name = variable.path.replace("/", "_")
            layout = backends.sharding.get_state_layout(variable)
            options: dict[str, object] = {"shape": variable.shape, "layout": layout}
            if group.algorithm == "muon":
                order = -1 if _is_transposed(variable) else 1
                options = {"shape": muon.get_variance_shape(variable.shape[::order])[::order]}
            moment = self.add_variable(variable.shape, layout=layout, name=f"{name}_momentum")
            self._first_moments.append(moment)
            self._second_moments.append(self.add_variable(**options, name=f"{name}_variance"))
            if self.update_options.lookahead:
                average = self.add_variable(variable.shape, layout=layout, name=f"{name}_update")
                self._average_updates.append(average)

    def _backend_update_step(
        self,
        gradients: Sequence[Tensor],
        variables: Sequence[keras.Variable],
        learning_rate: Tensor,
    ) -> None:
        """Overrides Keras's hook that updates all weights together, so that Muon can stack them."""
        schedule = Schedule(*ops.unstack(self._schedule_values.value))
        multiplier, momentum, decay = self.hyperparameters(schedule, self.step)
        multipliers = {"muon": multiplier, "adamw": multiplier}
        if (scale := self.update_options.adamw_warmdown_scale) != 1:
            warmdown_steps = ops.multiply(schedule.warmdown_steps, scale)
            adamw_schedule = schedule._replace(warmdown_steps=warmdown_steps)
            multipliers["adamw"] = self.hyperparameters(adamw_schedule, self.step)[0]
        multipliers = {k: x * ops.cast(learning_rate, "float32") for k, x in multipliers.items()}
        if self.update_options.lookahead:  # On torch, the updates are in place.
            previous_values = [ops.copy(variable.value) for variable in variables]

        def compute_learning_rate(group: ParameterGroup) -> Tensor:
            peak_rate = group.get_learning_rate(schedule)
            return multipliers[group.algorithm] * peak_rate * group.learning_rate_scale

        stacks = collections.defaultdict(list)
        for gradient, variable in zip(gradients, variables, strict=True):
            group = self._groups[keras_compat.get_variable_index(self, variable)]
            if group.algorithm == "adamw":
                self._apply_adamw(gradient, variable, group, compute_learning_rate(group))
            else:
                layout = backends.sharding.get_state_layout(variable)
                stacks[group, variable.shape, layout and layout.axes].append((gradient, variable))
        for (group, _, _), stack in stacks.items():
            self._apply_muon(stack, compute_learning_rate(group), momentum, decay)
        if self.update_options.lookahead:
            self._apply_lookahead(schedule, variables, previous_values)

    def _apply_lookahead(
        self, schedule: Schedule, variables: Sequence[keras.Variable], previous_values: list[Tensor]
    ) -> None:
        """Moves the weights along their average update, to where the next gradient is taken."""
        peak, rate = self.update_options.lookahead, compute_lookahead_rate(schedule)
        last_size, next_size = (
            ops.where(
                is_lookahead_step(schedule, i), peak * self.hyperparameters(schedule, i)[0], 0.0
            )
            for i in (self.step, self.step + 1)
        )
        for variable, previous_value in zip(variables, previous_values, strict=True):
            average = self._average_updates[keras_compat.get_variable_index(self, variable)]
            update = variable.value - previous_value + last_size * average.value
            new_average = average.value + rate * (update - average.value)
            average.assign(new_average)
            variable.assign(variable.value + next_size * new_average)

    def _get_moments(self, variable: keras.Variable) -> tuple[keras.Variable, keras.Variable]:
        index = keras_compat.get_variable_index(self, variable)
        return self._first_moments[index], self._second_moments[index]

    def _apply_adamw(
        self,
        gradient: Tensor,
        variable: keras.Variable,
        group: ParameterGroup,
        learning_rate: Tensor,
    ) -> None:
        first, second = self._get_moments(variable)
        step_count = ops.cast(self.iterations + 1, "float32")
        mean = first.value + (1 - group.beta_1) * (gradient - first.value)
        square = second.value + (1 - group.beta_2) * (gradient * gradient - second.value)
        stddev = ops.sqrt(square / (1 - group.beta_2**step_count)) + ADAM_EPSILON
        update = (learning_rate / (1 - group.beta_1**step_count)) * mean / stddev
        first.assign(mean)
        second.assign(square)
        variable.assign(variable.value * (1 - learning_rate * group.weight_decay) - update)

    def _apply_muon(
        self, stack: list[tuple], learning_rate: Tensor, momentum: Tensor, decay: Tensor
    ) -> None:
        """Updates `(gradient, kernel)` pairs of one shape."""
        kernels = [kernel for _, kernel in stack]
        nesterov = []
        for gradient, kernel in stack:
            first = self._get_moments(kernel)[0]
            mean = first.value + (1 - momentum) * (gradient - first.value)
            first.assign(mean)
            nesterov.append(ops.cast(gradient + momentum * (mean - gradient), self.matmul_dtype))
        second_moments = [self._get_moments(kernel)[1] for kernel in kernels]
        stacks = ops.stack(nesterov), ops.stack([moment.value for moment in second_moments])
        compute_direction, (input_dim, output_dim) = muon.compute_direction, kernels[0].shape[-2:]
        if _is_transposed(kernels[0]):
            compute_direction, input_dim, output_dim = _compute_transposed, output_dim, input_dim
        # Each expert of a stacked kernel is a matrix of its own.
        matrices, variances = (ops.reshape(x, (-1, *x.shape[-2:])) for x in stacks)
        results = backends.sharding.map_matrices(compute_direction, matrices, variances, kernels[0])
        directions, variances = map(ops.reshape, results, (x.shape for x in stacks))
        learning_rate = learning_rate * max(1.0, output_dim / input_dim) ** 0.5
        for index, (kernel, second) in enumerate(zip(kernels, second_moments, strict=True)):
            direction, weight = directions[index], kernel.value
            # Cautious decay acts only where the update also shrinks the weight.
            decay_term = ops.where(direction * weight >= 0, decay * weight, 0.0)
            kernel.assign(weight - learning_rate * (direction + decay_term))
            second.assign(variances[index])

    def load_own_variables(self, store: Mapping) -> None:
        # A model that was saved before its first step has no moments, and needs none.
        slot_count = 3 if self.update_options.lookahead else 2
        moment_count = slot_count * len(keras_compat.get_trainable_variables(self))
        if len(store.keys()) > len(self.variables) - moment_count:
            super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        schedule = self.fixed_schedule and dict(self.fixed_schedule)
        groups = [dataclasses.asdict(group) for group in self.parameter_groups]
        config = super().get_config() | {"schedule": schedule}
        if self._follows_recipe and not self.built:
            config["update_options"] = None
        elif self.update_options != UpdateOptions():
            config["update_options"] = dataclasses.asdict(self.update_options)
        return config | ({"parameter_groups": groups} if groups else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping | None = None) -> Self:
        # The stored options determine the stored variables, so no recipe may replace them.
        return super().from_config({"update_options": {}} | config, custom_objects)
