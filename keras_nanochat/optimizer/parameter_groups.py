"""The assignment of weights to Muon or to an AdamW group."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from keras_nanochat.config.recipe import Schedule
from keras_nanochat.model.extensions.subclasses import is_kernel_stack
from keras_nanochat.utils.integers import check_range

LEARNING_RATE_FIELDS = tuple(name for name in Schedule._fields if name.endswith("_lr"))


@dataclasses.dataclass(frozen=True)
class ParameterGroup:
    """The settings of `MuonAdamW` for the weights whose paths match `pattern`.

    Args:
        pattern: A regular expression for the end of a weight's path, from any `/` on.
        learning_rate_field: The field of `Schedule` that holds the peak learning rate. Defaults to
            "matrix_lr" for Muon and "unembedding_lr" for AdamW.
        learning_rate_scale: A multiplier for that learning rate.
        beta_1: AdamW's decay of the first moment.
        beta_2: AdamW's decay of the second moment.
        weight_decay: AdamW's weight decay. Muon takes its momentum and decay from the schedule.
        algorithm: "adamw", or "muon" for kernels of shape `[in, out]` or `[experts, in, out]`.

    Example:
    ```python
    group = kn.ParameterGroup("attention/gate/kernel", learning_rate_scale=0.5, weight_decay=0.01)
    kn.from_preset().compile(kn.MuonAdamW(parameter_groups=[group]))
    ```
    """

    pattern: str
    learning_rate_field: str | None = None
    learning_rate_scale: float = 1.0
    beta_1: float = 0.8
    beta_2: float = 0.95
    weight_decay: float = 0.0
    algorithm: Literal["adamw", "muon"] = "adamw"

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(
                f"pattern={self.pattern!r} is not a regular expression: {error}"
            ) from None
        if self.algorithm not in ("adamw", "muon"):
            raise ValueError(f'algorithm={self.algorithm!r} must be "adamw" or "muon".')
        if (field := self.learning_rate_field) not in (None, *LEARNING_RATE_FIELDS):
            raise ValueError(f"learning_rate_field={field!r} must be in {LEARNING_RATE_FIELDS}.")
        check_range("learning_rate_scale", self.learning_rate_scale, 0)
        check_range("weight_decay", self.weight_decay, 0)
        for name in ("beta_1", "beta_2", "weight_decay"):
            value = getattr(self, name)
            if self.algorithm == "muon" and value != getattr(ParameterGroup, name):
                raise ValueError(f"{name}={value} applies only to AdamW. Muon follows `Schedule`.")
            if name != "weight_decay" and not 0 <= value < 1:
                raise ValueError(f"{name}={value} must be at least 0 and less than 1.")

    def matches_path(self, path: str) -> bool:
        """Returns whether the weight at `path` matches `pattern`."""
        return re.fullmatch(f"(?:.+/)?(?:{self.pattern})", path) is not None

    def get_learning_rate(self, schedule: Schedule) -> float:
        """Returns the group's field of `schedule`, before `learning_rate_scale`."""
        default_field = "matrix_lr" if self.algorithm == "muon" else "unembedding_lr"
        return getattr(schedule, self.learning_rate_field or default_field)


HEAD_GROUP = ParameterGroup(r"(exit/head|tied_embedding)/.+", "unembedding_lr", 1, 0.8, 0.96, 0.01)
MUON_GROUP = ParameterGroup(r"transformer_layer_\d+/.+/(lora_)?kernel(_a|_b)?", algorithm="muon")
# Weights are routed by path, never by rank: embedding tables and the head are matrices too.
DEFAULT_GROUPS = (
    MUON_GROUP,
    HEAD_GROUP,
    ParameterGroup(r"token_embedding/.+", "embedding_lr", 1.0, 0.8, 0.995, 0.001),
    ParameterGroup(r"value_embedding_\d+/.+", "embedding_lr", 0.5, 0.8, 0.995, 0.01),
    ParameterGroup(r"transformer_layer_\d+/residual_lambda", "scalar_lr", 0.01, 0.8, 0.95, 0.05),
    ParameterGroup(r"transformer_layer_\d+/x0_lambda", "scalar_lr", 1.0, 0.96, 0.95),
    ParameterGroup(r"entry/smear_.+|exit/backout_lambda", "smear_lr"),
    ParameterGroup(r"[^/]*norm_scale", "scalar_lr", 0.01),
    ParameterGroup(r"[^/]*norm_gamma", "scalar_lr", 0.01, 0.8, 0.95, 0.05),
)
FALLBACK_GROUP = ParameterGroup(".+")


def find_parameter_group(
    path: str, shape: Sequence[int], custom_groups: Sequence[ParameterGroup] = ()
) -> ParameterGroup:
    """Returns the first group that matches the weight at `path`, or else `FALLBACK_GROUP`."""
    for group in (*custom_groups, *DEFAULT_GROUPS):
        if not group.matches_path(path):
            continue
        is_custom = group in custom_groups
        if group.algorithm == "adamw" or len(shape) == 2 or (is_custom and len(shape) == 3):
            return group
        if is_custom:
            raise ValueError(
                f"The Muon group with pattern={group.pattern!r} matches {path!r} of shape "
                f"{tuple(shape)}. Muon takes only 2-D and 3-D kernels: use a more specific pattern."
            )
    return MUON_GROUP if is_kernel_stack(path, shape) else FALLBACK_GROUP
