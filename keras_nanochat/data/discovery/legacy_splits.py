"""The training data that release 0.2.0 selected.

It is never trained on. Its fingerprint identifies a stored run that used the wrong split.
"""

from pathlib import Path

from keras_nanochat.data.discovery import corpus
from keras_nanochat.data.discovery.data_files import get_file_suffix
from keras_nanochat.data.discovery.splits import SPLIT_BY_WORD
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.data.readers.columns import DEFAULT_TEXT_COLUMN

SUFFIX_GROUPS = ((".parquet", ".jsonl"), (".txt", ".md"))  # The first that has files was read.


def select_legacy_chunks(root: Path) -> list[CorpusChunk]:
    """Returns the training chunks of a corpus, selected without regard to file names."""
    paths = [root] if root.is_file() else [p for p in sorted(root.rglob("*")) if p.is_file()]
    visible = [p for p in paths if not any(part[0] == "." for part in p.relative_to(root).parts)]
    groups = ([p for p in visible if get_file_suffix(p) in group] for group in SUFFIX_GROUPS)
    files = next(filter(None, groups), [])
    if corpus.is_sharded(files):
        return corpus.read_chunks(files[:-1], DEFAULT_TEXT_COLUMN)
    if not (chunks := corpus.read_chunks(files, DEFAULT_TEXT_COLUMN)):
        raise ValueError(f"Release 0.2.0 found no text in {root}.")
    return corpus.hold_out_tail(chunks)[0]


def select_legacy_conversation_files(root: Path, files: list[Path]) -> list[Path]:
    """Returns the training files: those with `train` or with no split word in their path."""

    def is_training_file(file: Path) -> bool:
        path = file.relative_to(root).as_posix().lower()
        words = path.translate(str.maketrans("/._-", "    ")).split()
        return "train" in words or SPLIT_BY_WORD.keys().isdisjoint(words)

    return list(filter(is_training_file, files)) or files
