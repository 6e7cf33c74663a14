"""The flags that set a model's architecture and recipe."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.commands.data import TokenizerSettings
from keras_nanochat.config.commands.run import StepSettings
from keras_nanochat.config.recipe import Recipe, get_named_defaults


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizeFlags(Recipe):
    """A model's size and its recipe.

    Attributes:
        depth: Number of layers, which sets the width, batch size, total steps and optimizer.
        head_dim: Dimension of an attention head.
        max_seq_len: Context length in tokens.
        vocab_size: Tokens in the vocabulary, which are those of --tokenizer or else 32768.
    """

    depth: int = 20
    head_dim: int = 128
    max_seq_len: int = 2048
    vocab_size: int | None = None


# Every optional field of `Architecture` is a flag. `max_sequence_length` has upstream's name.
ARCHITECTURE_FLAGS = {
    field.name: field
    for field in dataclasses.fields(Architecture)
    if field.default is not dataclasses.MISSING and field.name != "max_sequence_length"
}
MODEL_DEFAULTS = dataclasses.asdict(SizeFlags())
MODEL_DEFAULTS |= {name: field.default for name, field in ARCHITECTURE_FLAGS.items()}


def _make_optional(field: dataclasses.Field) -> tuple[str, Any, None]:
    """Returns `field` with the default None, and with its actual default in the help."""
    hint = tyro.conf.arg(help_behavior_hint=f"(default: {MODEL_DEFAULTS[field.name]})")
    flag_type: Any = field.type
    return field.name, Annotated[flag_type | None, tyro.conf.DisallowNone, hint], None


if TYPE_CHECKING:
    OptionalFlags = SizeFlags
else:
    OptionalFlags = dataclasses.make_dataclass(
        "OptionalFlags",
        map(_make_optional, [*dataclasses.fields(SizeFlags), *ARCHITECTURE_FLAGS.values()]),
        bases=(SizeFlags,),
        namespace={"__doc__": Architecture.__doc__},  # tyro reads the flags' help from it
        frozen=True,
        kw_only=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(StepSettings, OptionalFlags):
    """The flags of a model. One that is None gets the named recipe's default, or else its own."""

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in MODEL_DEFAULTS}
        vars(self)["_given"] = {name: value for name, value in values.items() if value is not None}
        flags = MODEL_DEFAULTS | self.given_flags
        self.apply_defaults(get_named_defaults(flags["recipe"], flags["depth"]))

    @property
    def given_flags(self) -> dict[str, Any]:
        """The flags of the model that the caller passed, even those that equal their default."""
        return vars(self)["_given"]

    def apply_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Sets each flag that was not given to its value in `defaults` or `MODEL_DEFAULTS`."""
        vars(self).update(MODEL_DEFAULTS | dict(defaults) | self.given_flags)
        self.build_recipe()  # checks the values

    def get_architecture_flags(self) -> dict[str, Any]:
        """Returns the flags that have the name of an `Architecture` field."""
        return {name: getattr(self, name) for name in ARCHITECTURE_FLAGS}

    def build_architecture(self, vocabulary_size: int | None = None) -> Architecture:
        """Returns the architecture that these settings describe."""
        return Architecture.from_depth(
            self.depth,
            vocabulary_size or self.vocab_size or TokenizerSettings.vocab_size,
            aspect_ratio=self.aspect_ratio,
            head_dim=self.head_dim,
            max_sequence_length=self.max_seq_len,
            **self.get_architecture_flags(),
        )

    def build_recipe(self) -> Recipe:
        """Returns the `Recipe` fields, which a preset stores."""
        return Recipe(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Recipe)})
