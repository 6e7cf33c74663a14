"""The flags of `speedrun`."""

from pathlib import Path
from typing import Annotated

from keras_nanochat.config.commands.pretrain import DownloadSettings
from keras_nanochat.config.commands.run import Range, ResumableSettings, parse_duration
from keras_nanochat.config.recipe import RecipeName

TASKS = ("core", "arc_easy", "arc_challenge", "mmlu", "gsm8k", "chatcore", "arithmetic")


class SpeedrunSettings(ResumableSettings):
    """Train the best chat model that fits a time budget. Rerunning the command continues it.

    Attributes:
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
    """

    budget: str = "8h"
    data: str | None = None
    text_column: str | None = None
    chat_data: str | None = None
    skip_invalid: bool = False
    tasks: str | None = None
    task_data: str | None = None
    core_data: str | None = None
    depth: Annotated[int | None, Range(1)] = None
    recipe: RecipeName | None = None
    max_output_gb: Annotated[float, Range(0)] = 20.0
    download_directory: Path = DownloadSettings.out

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_duration(self.budget)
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
