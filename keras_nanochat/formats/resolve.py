"""Resolution of the `preset` argument of `from_preset` to a reader, with any download."""

import functools
import glob
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import kagglehub
from huggingface_hub import hf_hub_download, snapshot_download

from keras_nanochat.formats import keras_preset, run_checkpoint, transformers_layout, upstream
from keras_nanochat.formats.keras_preset import BUILT_IN_PRESETS, SavedPreset, UntrainedPreset
from keras_nanochat.formats.run_checkpoint import RunCheckpoint
from keras_nanochat.formats.transformers_layout import TransformersCheckpoint
from keras_nanochat.formats.upstream import UpstreamCheckpoint
from keras_nanochat.run_store import layout, mirror
from keras_nanochat.utils.downloads import retry_download
from keras_nanochat.utils.logging import logger

# Weights are downloaded on demand: a repository may contain many steps, stages and formats.
METADATA_PATTERNS = ("*.json", "*.tiktoken", "*.jinja")
HANDLE_HINT = "Check the name and the connection, and log in if the model is private."

type PresetSource = (
    UntrainedPreset | SavedPreset | UpstreamCheckpoint | RunCheckpoint | TransformersCheckpoint
)
type FetchFile = Callable[[Path], Path]  # downloads a weight file, if it is remote


def resolve_preset(preset: str | os.PathLike, step: int | None = None) -> PresetSource:
    """Returns the reader for a built-in name, a path or a remote handle."""
    name = os.fspath(preset)
    source = _create_reader(name, *_locate_preset(name), step)
    if step not in (None, stored_step := getattr(source, "step", None)):
        contents = "one model" if stored_step is None else f"the checkpoint of step {stored_step}"
        raise ValueError(f"{step=} is not in {name}, which loads only {contents}. Omit step.")
    return source


def resolve_tokenizer(preset: str | os.PathLike) -> keras_preset.StoredTokenizer:
    """Reads a tokenizer that was saved without a model, or that of `resolve_preset(preset)`."""
    name = os.fspath(preset)
    path, fetch = _locate_preset(name)
    if (path / "assets" / "tokenizer").is_dir():
        return keras_preset.read_tokenizer(path)
    for candidate in (path, path / "tokenizer.pkl", path / "tokenizer" / "tokenizer.pkl"):
        if candidate.suffix == ".pkl" and candidate.is_file():
            return upstream.read_tokenizer(candidate)
    if (path / "tokenizer_config.json").is_file():
        return transformers_layout.read_tokenizer(path / "tokenizer.json")
    return _create_reader(name, path, fetch, None).read_tokenizer()


def _locate_preset(name: str) -> tuple[Path, FetchFile]:
    if name.startswith("hf://"):
        return _download_from_hub(name, name.removeprefix("hf://").strip("/").split("/"))
    if name.startswith("kaggle://"):
        download = functools.partial(kagglehub.model_download, name.removeprefix("kaggle://"))
        return Path(retry_download(download, name, HANDLE_HINT)), Path
    if url := mirror.get_remote_url(name):
        return mirror.download_run_model(url), Path
    if "://" in name:
        raise ValueError(f"{name} has an unknown scheme. Use hf://, kaggle://, gs:// or a path.")
    path = Path(name).expanduser()
    has_model = _find_config_directory(path) or layout.is_run_directory(path)
    if name in BUILT_IN_PRESETS and has_model:
        raise ValueError(f"{name!r} is both a built-in preset and a directory. Pass './{name}'.")
    return path, Path


def _download_from_hub(handle: str, parts: list[str]) -> tuple[Path, FetchFile]:
    repository, subpath = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    if ".." in parts:
        raise ValueError(f"{handle} contains `..`. Use hf://OWNER/REPOSITORY[/SUBDIRECTORY].")
    subdirectory = subpath.parent if upstream.STEP_FILE_PATTERN.fullmatch(subpath.name) else subpath
    prefix = PurePosixPath(glob.escape(str(subdirectory)))
    # Upstream's layout has the tokenizer outside the checkpoint's directory.
    patterns = [*(str(prefix / pattern) for pattern in METADATA_PATTERNS), "*tokenizer.pkl"]
    root = Path(
        retry_download(
            lambda: snapshot_download(repository, allow_patterns=patterns), handle, HANDLE_HINT
        )
    )
    if not (root / subdirectory).is_dir():
        raise ValueError(f"{handle} contains no model and no tokenizer. Check its path.")

    def fetch_file(path: Path) -> Path:
        filename = path.relative_to(root).as_posix()
        # The name of a snapshot directory is its commit hash.
        download: Callable[..., object] = functools.partial(hf_hub_download, filename=filename)
        if not path.suffix:  # the directory of a training checkpoint's arrays
            pattern = f"{glob.escape(filename)}/*"
            download = functools.partial(snapshot_download, allow_patterns=[pattern])
        description = f"hf://{repository}/{filename}"
        retry_download(lambda: download(repository, revision=root.name), description)
        return path

    return root / subpath, fetch_file


def _find_config_directory(path: Path) -> Path | None:
    return next(
        (p for p in (path, path / layout.MODEL_DIRECTORY) if (p / "config.json").is_file()), None
    )


def _create_reader(name: str, path: Path, fetch: FetchFile, step: int | None) -> PresetSource:
    is_remote = "://" in name
    match = upstream.STEP_FILE_PATTERN.fullmatch(path.name)
    if match and (is_remote or path.is_file()):
        return UpstreamCheckpoint(path.parent, int(match[1]), fetch)
    saved = _find_config_directory(path)
    if not saved and name not in BUILT_IN_PRESETS:
        found = run_checkpoint.find_run_model(path)
        if isinstance(found, RunCheckpoint):
            return RunCheckpoint(found.directory, fetch)
        saved = found
    runs = upstream.find_checkpoint_directories(path)
    # A fork may publish its own transformers port beside the checkpoints.
    if runs and (not saved or runs == [saved] or not _has_supported_config(saved)):
        runs = [run for run in runs if step in upstream.find_steps(run)] or runs
        return UpstreamCheckpoint(_select_directory(name, path, runs), step, fetch)
    if not saved and is_remote:
        directories = sorted(filter(None, map(_find_config_directory, path.iterdir())))
        saved = _select_directory(name, path, directories) if directories else None
    if saved and transformers_layout.is_transformers_checkpoint(saved):
        return TransformersCheckpoint(saved, fetch)
    if saved:
        return SavedPreset(saved, fetch)
    if name in BUILT_IN_PRESETS:
        path = keras_preset.BUILT_IN_DIRECTORY / name
        return SavedPreset(path) if (path / "config.json").exists() else UntrainedPreset(name)
    if path.exists():
        raise ValueError(
            f"{name} contains no model: expected config.json, model/config.json or upstream's "
            "model_STEP.pt. Load a .keras file with `keras.saving.load_model`, and a path with "
            "only a tokenizer with `NanochatTokenizer.from_preset`."
        )
    names = ", ".join(BUILT_IN_PRESETS)
    raise ValueError(f"Unknown preset {name!r}: not a directory or one of {names}.")


def _has_supported_config(directory: Path) -> bool:
    is_own_preset = keras_preset.is_backbone_config(directory / "config.json")
    return is_own_preset or transformers_layout.is_transformers_checkpoint(directory)


def _select_directory(name: str, root: Path, directories: list[Path]) -> Path:
    """Returns the only one of `directories`, or the only SFT model, as upstream's chat does."""
    if len(directories) == 1:
        return directories[0]
    subpaths = {path: path.relative_to(root).as_posix() for path in directories}
    handles = {path: f"{name.rstrip('/')}/{subpath}" for path, subpath in subpaths.items()}
    selected = [
        p for p, subpath in subpaths.items() if "sft" in subpath.lower() or p.name == "chat"
    ]
    if len(selected) != 1:
        raise ValueError(f"{name} has several runs. Pass one of {', '.join(handles.values())}.")
    handle = handles.pop(selected[0])
    logger.info(f"Loading {handle}. For another stage, pass {' or '.join(handles.values())}.")
    return selected[0]
