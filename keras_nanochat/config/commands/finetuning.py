"""The flags of `sft` and `rl`."""

from typing import Annotated, Any

from tyro.conf import Positional

from keras_nanochat.config.commands.run import Range, RunSettings, select_fields
from keras_nanochat.config.recipe import FINETUNING_LR_FRAC

LEARNING_RATE_FLAGS = ("embedding_lr", "unembedding_lr", "matrix_lr")
SCHEDULE_FLAGS = ("warmup_ratio", "warmdown_ratio", "final_lr_frac")


class FinetuningSettings(RunSettings):
    """Flags that `sft` and `rl` share.

    Attributes:
        model: A run directory, a preset's name or directory, or an upstream checkpoint.
        model_step: The step of a checkpoint to load (default: the latest).
        num_epochs: Passes over the data.
        num_iterations: Total training steps (-1: use num_epochs).
        skip_invalid: Skip and count invalid records, instead of stopping at the first.
    """

    model: Positional[str]
    model_step: int | None = None
    num_epochs: Annotated[int, Range(1)] = 1
    num_iterations: Annotated[int, Range(1, unset=-1)] = -1
    skip_invalid: bool = False

    def compute_total_steps(self, steps_per_epoch: int) -> int:
        """Returns `num_iterations` if it is set, or else the steps in `num_epochs` epochs."""
        return self.num_iterations if self.num_iterations > 0 else self.num_epochs * steps_per_epoch

    def get_learning_rates(self) -> dict[str, Any]:
        """Returns the learning rate flags that are set, by their `Recipe` field names."""
        learning_rates = select_fields(self, *LEARNING_RATE_FLAGS)
        return {name: value for name, value in learning_rates.items() if value is not None}

    def get_fingerprint(self) -> dict[str, Any]:
        names = ("stage", "num_epochs", "num_iterations", "seed", "init_lr_frac")
        return select_fields(self, *names, *LEARNING_RATE_FLAGS)


class SFTSettings(FinetuningSettings):
    """Fine-tune a model on conversations. Rerunning the command resumes a stopped run.

    Attributes:
        data: Conversations: a path, gs:// URL or Hub dataset id (default: upstream's mixture).
        val_data: Conversations for validation (default: data's own split, or 5% of it).
        task_data: A directory with local copies of the mixture and tasks (default: the hub's).
        mmlu_epochs: Epochs of MMLU in the mixture.
        gsm8k_epochs: Epochs of GSM8K in the mixture.
        max_seq_len: Sequence length (default: the model's context length).
        total_batch_size: Tokens per step (default: the model's, or fewer for little data).
        embedding_lr: AdamW's learning rate for the embeddings (default: the model's).
        unembedding_lr: AdamW's learning rate for the output head (default: the model's).
        matrix_lr: Muon's learning rate (default: the model's).
        init_lr_frac: Initial fraction of those learning rates.
        warmup_ratio: Fraction of the steps for learning rate warmup.
        warmdown_ratio: Fraction of the steps for the final learning rate decay.
        final_lr_frac: Final learning rates, as a fraction of the initial ones.
        load_optimizer: Start from the optimizer's state in the model's run directory (0: disabled).
        lora_rank: Train only LoRA adapters of this rank (0: train every weight).
        eval_every: Measure validation bits per byte every N steps and at the end (-1: never).
        eval_tokens: Maximum number of validation tokens to measure on.
        chatcore_every: Likewise for ChatCORE (default: 200 on the mixture, and otherwise never).
        chatcore_max_cat: Maximum number of problems of each multiple-choice task (-1: all).
        chatcore_max_sample: Maximum number of problems of each generative task.
        allow_code_execution: Let ChatCORE run the code that the model writes for HumanEval.
        sample_every: Reply to validation prompts every N steps and at the end (-1: never).
    """

    stage = "fine-tuning"
    data: str | None = None
    val_data: str | None = None
    task_data: str | None = None
    mmlu_epochs: Annotated[int, Range(0)] = 3
    gsm8k_epochs: Annotated[int, Range(0)] = 4
    max_seq_len: Annotated[int | None, Range(1)] = None
    total_batch_size: Annotated[int | None, Range(1)] = None
    embedding_lr: Annotated[float | None, Range(0)] = None
    unembedding_lr: Annotated[float | None, Range(0)] = None
    matrix_lr: Annotated[float | None, Range(0)] = None
    init_lr_frac: Annotated[float, Range(0)] = FINETUNING_LR_FRAC
    warmup_ratio: Annotated[float, Range(0, 1)] = 0.0
    warmdown_ratio: Annotated[float, Range(0, 1)] = 0.5
    final_lr_frac: Annotated[float, Range(0, 1)] = 0.0
    load_optimizer: int = 1
    lora_rank: Annotated[int, Range(0)] = 0
    eval_every: int = 200
    eval_tokens: int = 8 * 2**19
    chatcore_every: int | None = None
    chatcore_max_cat: int = -1
    chatcore_max_sample: int = 24
    allow_code_execution: bool = False
    sample_every: int = 200

    def get_fingerprint(self) -> dict[str, Any]:
        names = ("max_seq_len", "total_batch_size", "load_optimizer", "lora_rank")
        return super().get_fingerprint() | select_fields(self, *names, *SCHEDULE_FLAGS)


class RLSettings(FinetuningSettings):
    """Raise a chat model's reward on GSM8K. Rerunning the command resumes a stopped run.

    Attributes:
        data: Problems with GSM8K's fields: a path, gs:// URL or Hub dataset id (default: GSM8K).
        examples_per_step: Problems per training step.
        num_samples: Replies to each problem.
        max_new_tokens: Maximum number of tokens in a reply.
        temperature: Sampling temperature.
        top_k: Sample from the k most probable tokens (0: all).
        embedding_lr: AdamW's learning rate for the embeddings.
        unembedding_lr: AdamW's learning rate for the output head.
        matrix_lr: Muon's learning rate.
        weight_decay: Muon's cautious weight decay.
        init_lr_frac: Initial fraction of those learning rates.
        eval_every: Measure pass@k at the start, every N steps and at the end (-1: never).
        eval_examples: Problems for pass@k.
        eval_samples: The largest k.
    """

    stage = "reinforcement learning"
    data: str | None = None
    examples_per_step: Annotated[int, Range(1)] = 16
    num_samples: int = 16
    max_new_tokens: Annotated[int, Range(1)] = 256
    temperature: Annotated[float, Range(0)] = 1.0
    top_k: Annotated[int, Range(0)] = 50
    embedding_lr: Annotated[float, Range(0)] = 0.2
    unembedding_lr: Annotated[float, Range(0)] = 0.004
    matrix_lr: Annotated[float, Range(0)] = 0.02
    weight_decay: float = 0.0
    init_lr_frac: Annotated[float, Range(0)] = 0.05
    eval_every: int = 60
    eval_examples: Annotated[int, Range(1)] = 400
    eval_samples: Annotated[int, Range(1)] = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_samples < 2 or self.temperature == 0 or self.top_k == 1:
            raise ValueError(
                "RL needs differing samples: num_samples >= 2, temperature > 0 and top_k != 1. "
                f"Received {self.num_samples}, {self.temperature} and {self.top_k}."
            )

    def compute_steps_per_epoch(self, problem_count: int) -> int:
        """Returns the number of training steps in an epoch. The last one wraps around."""
        return -(-problem_count // self.examples_per_step)

    def get_fingerprint(self) -> dict[str, Any]:
        sampling = select_fields(self, "num_samples", "max_new_tokens", "temperature", "top_k")
        training = select_fields(self, "examples_per_step", "weight_decay")
        return super().get_fingerprint() | training | sampling
