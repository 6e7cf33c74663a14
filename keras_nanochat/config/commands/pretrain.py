"""The flags of `download`, `tokenizer`, `pretrain` and `demo`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro
from tyro.conf import arg

from keras_nanochat.config.architecture import Architecture
from keras_nanochat.config.commands import run
from keras_nanochat.config.commands.run import Range, RunSettings, Settings, StepSettings
from keras_nanochat.config.recipe import Recipe, get_named_defaults

CONTINUED_LR_FRAC = 0.3


class TokenizerSettings(Settings):
    """Train a tokenizer, and measure its compression on validation text.

    Attributes:
        data: A corpus: a file, a directory, a gs:// URL or a Hub dataset id.
        out: The output directory.
        text_column: The column of the documents (default: text, or the only column of strings).
        vocab_size: Number of tokens, special ones included.
        max_chars: Maximum number of characters to train on.
        doc_cap: Maximum number of characters to take from one record.
    """

    data: str
    out: Path
    text_column: str | None = None
    vocab_size: int = 32768
    max_chars: Annotated[int, Range(1)] = 2_000_000_000
    doc_cap: Annotated[int, Range(1)] = 10_000


class DownloadSettings(Settings):
    """Fetch upstream's ClimbMix shards. Run it again to finish an interrupted download.

    Attributes:
        out: The output directory.
        num_files: Training shards of about 100 MB each (-1: all). The validation shard is added.
        num_workers: Number of concurrent downloads.
    """

    out: Path = Path("~/.cache/nanochat/base_data_climbmix")
    num_files: Annotated[int, arg(aliases=["-n"])] = 8
    num_workers: Annotated[int, arg(aliases=["-w"])] = 4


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


class ModelSettings(StepSettings, OptionalFlags):
    """The flags of a model. One that is None gets the named recipe's default, or else its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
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


class PretrainSettings(RunSettings, ModelSettings):
    """Pretrain a new model, or continue one. Rerunning the command resumes a stopped run.

    Attributes:
        data: A corpus: a file, a directory, a gs:// URL or a Hub dataset id.
        text_column: The column of the documents (default: text, or the only column of strings).
        model: Continue this run, preset or upstream checkpoint, by default for one epoch.
        model_step: The step of an upstream checkpoint to load (default: the latest).
        init_lr_frac: With --model, the peak fraction of its learning rates (default: 0.3).
        tokenizer: A tokenizer or a model that has one (default: train one on the data).
        backbone: Train your subclass of NanochatBackbone, given as FILE.py:CLASS or MODULE:CLASS.
        packing: keep shuffles and loses no text; crop is upstream's best fit.
        streams: Number of corpus shards (default: the checkpoint's, or one per host).
        eval_every: Measure validation bits per byte every N steps and at the end (-1: never).
        eval_tokens: Maximum number of validation tokens to measure on.
        core_metric_every: Measure CORE every N steps and at the end (-1: never).
        core_metric_max_per_task: Maximum number of examples of each CORE task (-1: all).
        core_data: An eval bundle for CORE (default: download upstream's).
        sample_every: Sample text continuations every N steps and at the end (-1: never).
    """

    stage = "pretraining"
    data: str
    text_column: str | None = None
    model: str | None = None
    model_step: int | None = None
    init_lr_frac: Annotated[float | None, Range(0)] = None
    tokenizer: str | None = None
    backbone: str | None = None
    packing: Literal["keep", "crop"] = "keep"
    streams: int | None = None
    eval_every: int = 250
    eval_tokens: int = 8 * 2**19
    core_metric_every: int = -1
    core_metric_max_per_task: int = 500
    core_data: Path | None = None
    sample_every: int = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is None and (self.model_step, self.init_lr_frac) != (None, None):
            raise ValueError("model_step and init_lr_frac need `model`, the model to continue.")
        if self.model is not None and self.tokenizer is not None:
            raise ValueError(f"model={self.model!r} has its own tokenizer. Leave tokenizer unset.")
        if self.model is not None and self.backbone is not None:
            raise ValueError(f"model={self.model!r} has its own class. Leave backbone unset.")

    def get_fingerprint(self) -> dict[str, Any]:
        sizes = run.select_fields(self, "depth", "head_dim", "max_seq_len", "vocab_size")
        others = run.select_fields(self, "window_pattern", "packing", "seed", "init_lr_frac")
        architecture = self.get_architecture_flags().items()
        changes = {name: value for name, value in architecture if value != MODEL_DEFAULTS[name]}
        recipe = dataclasses.asdict(self.build_recipe())
        return recipe | sizes | others | {"architecture flags": changes or None}


class DemoSettings(Settings):
    """Train a toy model from scratch in minutes, with no download, and chat with it.

    Attributes:
        out: The run directory. The preset is saved in its `model` subdirectory.
    """

    out: Path = Path("runs/demo")
