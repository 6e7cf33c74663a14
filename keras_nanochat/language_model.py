"""The type of `lm` in the packages that `causal_lm` imports, which cannot import its class."""

from typing import Any, Protocol

from keras_nanochat.config.recipe import Recipe
from keras_nanochat.model.backbone import NanochatBackbone
from keras_nanochat.tokenizer.preprocessor import NanochatCausalLMPreprocessor
from keras_nanochat.tokenizer.tokenizer import NanochatTokenizer


class LanguageModel(Protocol):
    """The members of `NanochatCausalLM` that data, generation and export use."""

    backbone: NanochatBackbone
    preprocessor: NanochatCausalLMPreprocessor | None
    recipe: Recipe
    is_chat_model: bool
    runner_cache: Any  # `runners` holds a `ModelRunner` for each dtype.
    sampler: Any  # keras-hub's, as is `make_generate_function`
    make_generate_function: Any

    @property
    def tokenizer(self) -> NanochatTokenizer:
        """The preprocessor's tokenizer. Raises ValueError if the model has no preprocessor."""

    def check_tokenizer(self, tokenizer: NanochatTokenizer) -> None:
        """Raises ValueError if `tokenizer` does not match the model."""
