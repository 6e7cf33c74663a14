"""The flags of `speedrun`."""

import dataclasses
from pathlib import Path

from keras_nanochat.config.commands.pretrain import DownloadSettings
from keras_nanochat.config.commands.run import StepSettings, check_field_ranges, parse_duration
from keras_nanochat.config.recipe import RecipeName

TASKS = ("core", "arc_easy", "arc_challenge", "mmlu", "gsm8k", "chatcore", "arithmetic")
MIN_BUDGET_SECONDS = 20  # No machine starts every stage in less.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeedrunSettings(StepSettings):
    """Train the best chat model that fits a time budget. Rerunning the command continues it.

    Attributes:
        out: The output directory, which may be a gs:// URL.
        budget: The total time of all stages and invocations, as in 8h or 10m.
        data: A corpus, as for pretrain (default: ClimbMix, or TinyStories for a small model).
        text_column: The corpus's column of text (default: text, or the only one with strings).
        chat_data: Conversations, as for sft (default: upstream's, or generated for a small model).
        skip_invalid: Skip and count invalid conversations, which are otherwise an error.
        tasks: Some of core,arc_easy,arc_challenge,mmlu,gsm8k,chatcore,arithmetic, or none
            (default: by budget and model size, and none with both --data and --chat-data).
        task_data: A directory with local copies of the chat tasks (default: the hub's).
        core_data: An eval bundle for CORE (default: download upstream's).
        depth: Number of layers (default: the best for the budget).
        recipe: The training recipe, as for pretrain (default: fast).
        max_output_gb: The size that --out must stay within, which limits the depth.
        download_directory: Where a downloaded corpus is kept.
        time_limit: Save and stop this invocation after this duration, as in 8h30m.
        resume_from: An earlier output directory to copy and continue. It is not modified.
        scratch: A larger directory for every checkpoint except the one at an early stop.
        save_interval: Time between checkpoints.
        seed: Random seed for weight initialization and data order.
        num_devices: Devices to use, on torch with a process each (default: JAX all, torch one).
    """

    out: Path
    budget: str = "8h"
    data: str | None = None
    text_column: str | None = None
    chat_data: str | None = None
    skip_invalid: bool = False
    tasks: str | None = None
    task_data: str | None = None
    core_data: str | None = None
    depth: int | None = None
    recipe: RecipeName | None = None
    max_output_gb: float = 20.0
    download_directory: Path = DownloadSettings.out
    time_limit: str | None = None
    resume_from: Path | None = None
    scratch: Path | None = None
    save_interval: str = "15m"
    seed: int = 0
    num_devices: int | None = None

    def __post_init__(self) -> None:
        check_field_ranges(self, ["depth", "num_devices"], 1)
        check_field_ranges(self, ["seed", "max_output_gb"], 0)
        for duration in (self.save_interval, self.time_limit):
            parse_duration(duration or 0)
        if self.budget_seconds < MIN_BUDGET_SECONDS:
            raise ValueError(
                f"budget={self.budget!r} is too short to train a model on any hardware. Use at "
                "least 2m. A number without a unit is in seconds."
            )
        if set(self.list_named_tasks() or ()) - set(TASKS):
            raise ValueError(f"tasks={self.tasks!r} must be none, or some of {','.join(TASKS)}.")

    @property
    def budget_seconds(self) -> float:
        """The budget in seconds."""
        return parse_duration(self.budget)

    def list_named_tasks(self) -> list[str] | None:
        """Returns the names in `tasks`, or None if the plan chooses them."""
        if self.tasks is None:
            return None
        names = self.tasks.split(",") if isinstance(self.tasks, str) else self.tasks
        return [name.strip() for name in names if name.strip() not in ("", "none")]

    def get_step_flags(self) -> dict[str, object]:
        """Returns the flags that every stage receives unchanged."""
        names = [field.name for field in dataclasses.fields(StepSettings)]
        return {name: getattr(self, name) for name in (*names, "num_devices")}
