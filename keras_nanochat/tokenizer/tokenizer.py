"""Byte-level BPE: trained with rustbpe, encoded with tiktoken."""

import base64
import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import keras_hub
import numpy as np
import rustbpe
import tiktoken

from keras_nanochat.formats import keras_preset, resolve
from keras_nanochat.formats.keras_preset import VOCABULARY_FILE
from keras_nanochat.formats.writing import saving
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.tokenizer.messages import build_turns, parse_chat, render_turns
from keras_nanochat.utils.integers import check_range

BOS = "<|bos|>"
_DELIMITERS = ("user", "assistant", "python", "output")
SPECIAL_TOKENS = (BOS, *(f"<|{name}_{end}|>" for name in _DELIMITERS for end in ("start", "end")))
# GPT-4's pattern, with numbers split into groups of two digits, not three, for small vocabularies.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
# Equivalent and faster: without possessive quantifiers, the first group needs no backtracking.
FAST_PATTERN = (
    r"(?:'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n])|\s+(?!\S)|\s+"
)
# The attributes that keras-hub reads. Its generation stops at either end token.
SPECIAL_TOKEN_ROLES = {
    "start_token": BOS,
    "pad_token": BOS,
    "end_token": "<|assistant_end|>",
    "end_token2": BOS,
}
MAX_WHITESPACE_RUN = 2**17


def _split_whitespace_runs(text: str) -> Iterator[str]:
    """Splits `text` only inside long whitespace runs, which overflow the regex engine's stack."""
    if not text.isascii():  # JSON can contain a lone surrogate, which Rust rejects.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    start = 0
    for end in range(MAX_WHITESPACE_RUN, len(text), MAX_WHITESPACE_RUN):
        if text[end - MAX_WHITESPACE_RUN : end].isspace():
            yield text[start:end]
            start = end
    yield text[start:]


@keras.saving.register_keras_serializable(package="keras_nanochat")
class NanochatTokenizer(keras_hub.tokenizers.Tokenizer):
    """nanochat's byte-level BPE tokenizer.

    It adds no BOS, and it encodes the name of a special token in a text as ordinary text.

    Args:
        vocabulary: The bytes of each ordinary token, in id order.
        split_pattern: The regular expression that pre-tokenizes text before merging.
        special_token_names: The special tokens, whose ids follow the ordinary ones.
        sequence_length: If set, outputs are truncated or padded with BOS to this length.

    Example:
    ```python
    tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo")
    assert tokenizer.detokenize(tokenizer("Tom saw a ball.")) == "Tom saw a ball."
    ```
    """

    backbone_cls = NanochatBackbone
    presets = keras_preset.BUILT_IN_PRESETS

    def __init__(
        self,
        vocabulary: Sequence[bytes] | None = None,
        split_pattern: str = SPLIT_PATTERN,
        special_token_names: Sequence[str] = SPECIAL_TOKENS,
        sequence_length: int | None = None,
        dtype: str | keras.DTypePolicy = "int32",
        **kwargs: Any,
    ) -> None:
        super().__init__(dtype=dtype, **kwargs)
        if missing := [name for name in SPECIAL_TOKENS if name not in special_token_names]:
            raise ValueError(f"special_token_names lacks nanochat's special tokens {missing}.")
        self.split_pattern = split_pattern
        self.special_token_names = tuple(special_token_names)
        self.sequence_length = sequence_length
        self.file_assets = [VOCABULARY_FILE]
        self._encoding: tiktoken.Encoding | None = None
        for role, name in SPECIAL_TOKEN_ROLES.items():
            setattr(self, role, name)
            setattr(self, f"{role}_id", None)
        if hasattr(keras.Layer, "train"):  # torch calls a layer's `train` to set its mode.
            self.__dict__["train"] = types.MethodType(keras.Layer.train, self)
        self.built = True
        if vocabulary is not None:
            self.set_vocabulary(vocabulary)

    @classmethod
    def from_preset(cls, preset: str | os.PathLike, **kwargs: Any) -> Self:
        """Loads a tokenizer.

        Args:
            preset: Any value that `keras_nanochat.from_preset` accepts, a directory that contains
                only a tokenizer, or upstream's `tokenizer.pkl`.
            **kwargs: Overrides of constructor arguments. `load_weights` and `step` are ignored.

        Returns:
            A `NanochatTokenizer`.

        Example:
        ```python
        tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo", sequence_length=16)
        ```
        """
        tokenizer = cls.from_stored(resolve.resolve_tokenizer(preset))
        if overrides := {key: kwargs[key] for key in kwargs.keys() - {"load_weights", "step"}}:
            return cls(tokenizer.get_ordinary_tokens(), **tokenizer.get_config() | overrides)
        return tokenizer

    @classmethod
    def from_stored(cls, stored: keras_preset.StoredTokenizer) -> Self:
        """Creates the tokenizer that a reader in `formats` returned."""
        with keras_preset.wrap_read_errors(stored.path):
            return cls.from_config(stored.config)

    @classmethod
    def train(cls, texts: Iterable[str], vocabulary_size: int = 32768) -> "NanochatTokenizer":
        """Trains a tokenizer.

        Args:
            texts: The training documents.
            vocabulary_size: The maximum number of tokens, including the 256 bytes and the special
                tokens. A small corpus may produce fewer.

        Returns:
            A `NanochatTokenizer`.

        Example:
        ```python
        tokenizer = kn.NanochatTokenizer.train(["Tom saw a ball.", "Mia saw a cat."], 270)
        ```
        """
        check_range("vocabulary_size", vocabulary_size, 256 + len(SPECIAL_TOKENS))
        trainer = rustbpe.Tokenizer()
        sections = (section for text in texts for section in _split_whitespace_runs(text))
        ordinary_count = vocabulary_size - len(SPECIAL_TOKENS)
        trainer.train_from_iterator(sections, ordinary_count, pattern=FAST_PATTERN)
        ranks = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
        return cls([bytes(token) for token, _ in ranks])

    def set_vocabulary(self, vocabulary: Sequence[bytes]) -> None:
        """Replaces the ordinary tokens."""
        tokens = set(vocabulary)
        if len(tokens) < len(vocabulary) or any(bytes([i]) not in tokens for i in range(256)):
            raise ValueError("vocabulary must contain all 256 single bytes and no duplicates.")
        pattern = FAST_PATTERN if self.split_pattern == SPLIT_PATTERN else self.split_pattern
        self._encoding = self._build_encoding(vocabulary, pattern)
        for role, name in SPECIAL_TOKEN_ROLES.items():
            setattr(self, f"{role}_id", len(vocabulary) + self.special_token_names.index(name))

    def _build_encoding(self, vocabulary: Sequence[bytes], pattern: str) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(vocabulary)}
        special = {name: len(ranks) + i for i, name in enumerate(self.special_token_names)}
        return tiktoken.Encoding(
            "nanochat", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
        )

    @property
    def has_vocabulary(self) -> bool:
        """False after `from_config`, until the assets are loaded."""
        return self._encoding is not None

    @property
    def encoding(self) -> tiktoken.Encoding:
        """The underlying tiktoken encoding."""
        if self._encoding is None:
            raise ValueError("The tokenizer has no vocabulary. Use `train` or `from_preset`.")
        return self._encoding

    def build_upstream_encoding(self) -> tiktoken.Encoding:
        """Returns `encoding` with `split_pattern` itself instead of `FAST_PATTERN`."""
        return self._build_encoding(self.get_ordinary_tokens(), self.split_pattern)

    @property
    def special_tokens(self) -> list[str]:
        return list(self.special_token_names)

    @property
    def special_token_ids(self) -> list[int]:
        return [self.token_to_id(name) for name in self.special_token_names]

    def vocabulary_size(self) -> int:
        return self.encoding.n_vocab

    def get_ordinary_tokens(self) -> list[bytes]:
        """Returns the bytes of every non-special token, in id order."""
        ordinary_count = self.vocabulary_size() - len(self.special_token_names)
        return self.encoding.decode_tokens_bytes(range(ordinary_count))

    def get_token_byte_counts(self) -> np.ndarray:
        """Returns the length in bytes of each token, which is 0 for special tokens."""
        lengths = [len(token) for token in self.get_ordinary_tokens()]
        return np.array(lengths + [0] * len(self.special_token_names), "int32")

    def get_vocabulary(self) -> list[str]:
        return [self.id_to_token(i) for i in range(self.vocabulary_size())]

    def id_to_token(self, id: int) -> str:
        """Returns a token's text. Bytes of an incomplete character become surrogate escapes."""
        return self._decode_bytes([id]).decode(errors="surrogateescape")

    def token_to_id(self, token: str) -> int:
        try:
            return self.encoding.encode_single_token(token.encode(errors="surrogateescape"))
        except KeyError:
            raise ValueError(f"{token!r} is not a single token of the vocabulary.") from None

    def encode(self, text: str | bytes) -> list[int]:
        """Returns the token ids of `text`."""
        if not isinstance(text, str | bytes):
            raise ValueError(f"text must be str or bytes, but got {type(text).__name__}.")
        return self.encode_document(text if isinstance(text, str) else text.decode())[1:].tolist()

    def encode_document(self, text: str) -> np.ndarray:
        """Returns BOS and the token ids of `text` as an array. Creating a list holds the GIL."""
        encode = functools.partial(self.encoding.encode_to_numpy, disallowed_special=())
        parts: list = [[self.start_token_id], *map(encode, _split_whitespace_runs(text))]
        return np.concatenate(parts, dtype="int32", casting="unsafe")

    def decode(self, ids: Sequence[int]) -> str:
        """Converts token ids to text.

        Args:
            ids: The token ids of one sequence.

        Returns:
            The text, with U+FFFD for each incomplete character.

        Example:
        ```python
        tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo")
        assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"
        ```
        """
        return self._decode_bytes(ids).decode(errors="replace")

    def _decode_bytes(self, ids: Sequence[int]) -> bytes:
        try:
            return self.encoding.decode_bytes(ids)
        except (KeyError, OverflowError):
            max_id = self.vocabulary_size() - 1
            invalid_id = next(i for i in ids if not 0 <= i <= max_id)
            raise ValueError(f"The id {invalid_id} is out of range (0 to {max_id}).") from None

    def render_conversation(self, conversation: Mapping | Sequence) -> tuple[list[int], list[int]]:
        """Applies the chat template, without truncation.

        Args:
            conversation: A list of `{"role", "content"}` messages, or `{"messages": [...]}`.

        Returns:
            The token ids, and a loss mask that is 1 for the tokens that the assistant generates.

        Example:
        ```python
        tokenizer = kn.NanochatTokenizer.from_preset("nanochat_demo")
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        token_ids, loss_mask = tokenizer.render_conversation(messages)
        ```
        """
        turns = build_turns(parse_chat(conversation))
        ids, weights = render_turns(turns, self.encode, self.token_to_id)
        return ids, [int(weight > 0) for weight in weights]

    def render_for_completion(self, conversation: Mapping | Sequence) -> list[int]:
        """Returns the prompt ids for the next reply, omitting any final assistant message."""
        ids, _ = self.render_conversation(conversation)
        start = self.token_to_id("<|assistant_start|>")
        if ids[-1] == self.end_token_id:
            return ids[: len(ids) - ids[::-1].index(start)]
        return [*ids, start]

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.tokenize(inputs)

    def tokenize(self, inputs: Any) -> Any:
        """Returns the ids of a text or a batch: lists, or tensors in a `tf.data` graph."""
        if tf := _get_tracing_tensorflow():
            return self._tokenize_in_graph(tf, tf.convert_to_tensor(inputs))
        inputs = convert_to_python(inputs)
        if isinstance(inputs, list):
            return [self.tokenize(text) for text in inputs]
        return self._encode_padded(inputs)

    def _encode_padded(self, text: str | bytes) -> list[int]:
        ids = self.encode(text)
        if self.sequence_length is None:
            return ids
        return (ids + [self.pad_token_id] * self.sequence_length)[: self.sequence_length]

    def _tokenize_in_graph(self, tf: types.ModuleType, texts: Any) -> Any:
        def encode_flat(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            sequences = [self._encode_padded(text) for text in texts]
            ids = [i for sequence in sequences for i in sequence]
            return np.array(ids, "int32"), np.array(list(map(len, sequences)), "int64")

        outputs = tf.numpy_function(encode_flat, [tf.reshape(texts, [-1])], (tf.int32, tf.int64))
        ids, lengths = (tf.ensure_shape(x, [None]) for x in outputs)
        if texts.shape.rank == 0:
            return tf.ensure_shape(ids, [self.sequence_length])
        if self.sequence_length is None:
            return tf.RaggedTensor.from_row_lengths(ids, lengths)
        return tf.reshape(ids, [-1, self.sequence_length])

    def detokenize(self, inputs: Any) -> Any:
        """Returns the text of a sequence of ids, or of each sequence in a batch."""
        if tf := _get_tracing_tensorflow():
            if inputs.shape.rank == 2:
                return tf.map_fn(self.detokenize, inputs, fn_output_signature=tf.string)
            text = tf.numpy_function(lambda ids: self.decode(ids.tolist()), [inputs], tf.string)
            return tf.ensure_shape(text, [])
        inputs = convert_to_python(inputs)
        if isinstance(inputs, int):
            return self.decode([inputs])
        if inputs and np.ndim(inputs[0]):
            return [self.detokenize(sequence) for sequence in inputs]
        return self.decode(inputs)

    def save_to_preset(self, preset_dir: str | os.PathLike) -> None:
        """Saves the tokenizer for `from_preset`, replacing only this package's own files.

        Args:
            preset_dir: The output directory.

        Example:
        ```python
        kn.NanochatTokenizer.from_preset("nanochat_demo").save_to_preset("saved_tokenizer")
        ```
        """
        with saving.stage_preset(preset_dir) as directory:
            super().save_to_preset(str(directory))

    def save_assets(self, dir_path: str | os.PathLike) -> None:
        """Writes tiktoken's text format: one line per token, with its base64 bytes and id."""
        tokens = enumerate(self.get_ordinary_tokens())
        lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in tokens)
        Path(dir_path, VOCABULARY_FILE).write_bytes(b"".join(lines))

    def load_assets(self, dir_path: str | os.PathLike) -> None:
        self.set_vocabulary(keras_preset.read_vocabulary(Path(dir_path)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "split_pattern": self.split_pattern,
            "special_token_names": list(self.special_token_names),
            "sequence_length": self.sequence_length,
        }


def _get_tracing_tensorflow() -> types.ModuleType | None:
    """Returns TensorFlow if it is tracing a graph, as in `Dataset.map`, and otherwise None."""
    tf = sys.modules.get("tensorflow")
    return tf if tf and not tf.executing_eagerly() else None


def convert_to_python(value: Any) -> Any:
    """Converts an array or tensor of any library to Python lists and scalars."""
    if hasattr(value, "to_list"):
        return value.to_list()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "numpy"):
        return convert_to_python(value.numpy())
    return list(value) if isinstance(value, tuple) else value
