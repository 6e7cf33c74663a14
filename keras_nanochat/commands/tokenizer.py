"""Training a tokenizer on a corpus."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_nanochat.config.commands.pretrain import TokenizerSettings
from keras_nanochat.data.discovery.corpus import check_splits, find_corpus_splits, load_split
from keras_nanochat.data.discovery.resolve import DataSource, get_source_name
from keras_nanochat.data.packing import group_chunks, tokenize_chunks
from keras_nanochat.data.readers.chunks import CorpusChunk
from keras_nanochat.run_store.layout import SPLITS_FILE
from keras_nanochat.run_store.mirror import open_location
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer
from keras_nanochat.utils.logging import logger


def train_on_corpus(
    chunks: Sequence[CorpusChunk],
    vocab_size: int,
    max_chars: int = TokenizerSettings.max_chars,
    doc_cap: int = TokenizerSettings.doc_cap,
) -> NanochatTokenizer:
    """Returns a tokenizer trained on `chunks`, which are the training split."""

    def iterate_texts() -> Iterator[str]:
        remaining_characters = max_chars
        for chunk in chunks:
            # A text file may be the entire corpus, so it is not capped like a document.
            cap = doc_cap if chunk.has_records else None
            for document in chunk.read_documents():
                yield (text := document[:cap][:remaining_characters])
                if (remaining_characters := remaining_characters - len(text)) <= 0:
                    return

    logger.info(f"Training a tokenizer of {vocab_size:,} tokens.")
    tokenizer = NanochatTokenizer.train(iterate_texts(), vocab_size)
    if (trained_size := tokenizer.vocabulary_size()) < vocab_size:
        logger.warning(f"The corpus has enough text for only {trained_size:,} tokens.")
    return tokenizer


def train_tokenizer(data: DataSource, out: str | os.PathLike, **flags: Any) -> dict[str, Any]:
    """Trains a BPE tokenizer and saves it as a preset, as the `tokenizer` command does.

    Args:
        data: A corpus: a file, directory, `gs://` URL, Hub dataset id, `Dataset` or DataFrame.
        out: The output directory or `gs://` URL, which must not hold a tokenizer or a model.
        **flags: The command's flags as keywords, such as `vocab_size=4096`.

    Returns:
        A dictionary with the path `tokenizer`, `vocab_size`, `validation_bytes_per_token`,
        `seconds`, and the counts of files and documents.

    Example:
    ```python
    with open("corpus.txt", "w") as file:
        file.writelines(f"The square of {n} is {n * n}.\\n" for n in range(2000))
    summary = kn.train_tokenizer("corpus.txt", "tokenizer", vocab_size=300)
    print(summary["validation_bytes_per_token"])
    ```
    """
    settings = TokenizerSettings(data=get_source_name(data), out=Path(out).expanduser(), **flags)
    with open_location(out) as location:
        location.reject_existing_entries(["tokenizer.json", "config.json", SPLITS_FILE])
        splits = find_corpus_splits(data, settings.text_column)
        logger.info(splits.format_summary())
        counts, start_time = check_splits(splits), time.perf_counter()
        limits = settings.vocab_size, settings.max_chars, settings.doc_cap
        tokenizer = train_on_corpus(load_split(splits, "train"), *limits)
        seconds = time.perf_counter() - start_time
        tokenizer.save_to_preset(location.path)
        splits.save_json(location.path)
        location.upload_changes()
    windows = group_chunks(load_split(splits, "validation"))
    documents = next(filter(None, (tokenize_chunks(window, tokenizer) for window in windows)))
    token_bytes = tokenizer.get_token_byte_counts()
    byte_count = sum(int(token_bytes[ids].sum()) for ids in documents)
    token_count = sum(len(ids) - 1 for ids in documents)
    return {
        "tokenizer": str(location),
        "vocab_size": tokenizer.vocabulary_size(),
        "validation_bytes_per_token": round(byte_count / token_count, 3),
        **counts,
        "seconds": round(seconds, 1),
    }
