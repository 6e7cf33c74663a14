"""The flags of `pretrain` and `demo`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from keras_nanochat.config.commands.fields import check_field_ranges, select_fields
from keras_nanochat.config.commands.model import MODEL_DEFAULTS, ModelSettings
from keras_nanochat.config.commands.run import RunSettings

CONTINUED_LR_FRAC = 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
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
    init_lr_frac: float | None = None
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
        check_field_ranges(self, ["init_lr_frac"], 0)
        if self.model is None and (self.model_step, self.init_lr_frac) != (None, None):
            raise ValueError("model_step and init_lr_frac need `model`, the model to continue.")
        if self.model is not None and self.tokenizer is not None:
            raise ValueError(f"model={self.model!r} has its own tokenizer. Leave tokenizer unset.")
        if self.model is not None and self.backbone is not None:
            raise ValueError(f"model={self.model!r} has its own class. Leave backbone unset.")

    def get_fingerprint(self) -> dict[str, Any]:
        sizes = select_fields(self, "depth", "head_dim", "max_seq_len", "vocab_size")
        others = select_fields(self, "window_pattern", "packing", "seed", "init_lr_frac")
        architecture = self.get_architecture_flags().items()
        changes = {name: value for name, value in architecture if value != MODEL_DEFAULTS[name]}
        recipe = dataclasses.asdict(self.build_recipe())
        return recipe | sizes | others | {"architecture flags": changes or None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Train a toy model from scratch in minutes, with no download, and chat with it.

    Attributes:
        out: The run directory. The preset is saved in its `model` subdirectory.
    """

    out: Path = Path("runs/demo")
