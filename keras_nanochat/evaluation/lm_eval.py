"""An adapter for lm-evaluation-harness. Run as a module, it is the harness's command line."""

import collections
import itertools
import os
import re
from collections.abc import Sequence

from keras_nanochat.causal_lm import NanochatCausalLM, from_preset
from keras_nanochat.evaluation.likelihood import ScoringRequest, score_continuations
from keras_nanochat.generation.detokenizer import detokenize_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.utils.hashing import compute_fingerprint
from keras_nanochat.utils.integers import check_range
from keras_nanochat.utils.logging import logger

try:
    from lm_eval import utils as harness_utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from tqdm import tqdm
except ModuleNotFoundError:
    raise ImportError("The harness is missing. Install this package's `lm-eval` extra.") from None

# The harness passes rendered chats as strings. In them, this Unicode noncharacter precedes the name
# of each special token, so that such a name in a task's text is tokenized as text.
SPECIAL_TOKEN_MARKER = "\ufdd0"
CONTEXT_BATCH_SIZE = 512  # the number of contexts that are sorted by length and scored together
DEFAULT_REPLY_LENGTH = 256  # tokens, or half of a shorter context
GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
type TokenPair = tuple[list[int], list[int]]  # the ids of a context and of its continuation


@register_model("keras_nanochat")
class NanochatHarnessLM(TemplateLM):
    """A nanochat model for `lm_eval.simple_evaluate`, registered as "keras_nanochat".

    Every text starts with BOS. Choices that share a context share its KV cache.

    Args:
        pretrained: A `NanochatCausalLM`, or anything that `from_preset` loads.
        dtype: The compute dtype, as in `Engine`.
        step: The step of a checkpoint to load, as in `from_preset`.
        max_length: Longer inputs are truncated on the left. Defaults to the context length.
        tools: Whether generation answers the model's calls to the calculator.
        seed: The seed of tasks that sample. By default, it is drawn from NumPy's global generator,
            which the harness seeds.
        batch_size: Passed by the harness and unused, as are `max_batch_size` and `device`. Batches
            are sized automatically, and the backend selects the device.

    Example:
    ```python
    from lm_eval.api.instance import Instance

    from keras_nanochat.evaluation.lm_eval import NanochatHarnessLM

    request = Instance("loglikelihood", {}, ("Tom saw", " a ball"), 0)
    [(log_likelihood, is_greedy)] = NanochatHarnessLM("nanochat_demo").loglikelihood([request])
    ```
    """

    def __init__(
        self,
        pretrained: NanochatCausalLM | str | os.PathLike,
        dtype: str | None = None,
        step: int | None = None,
        max_length: int | None = None,
        tools: bool = False,
        seed: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, NanochatCausalLM):
            if step is not None:
                raise ValueError(f"{step=} needs a checkpoint, but `pretrained` is a loaded model.")
            self.lm = pretrained
        else:
            self.lm = from_preset(pretrained, step=step)
        self.max_length = self.lm.backbone.max_sequence_length if max_length is None else max_length
        check_range("max_length", self.max_length, 2, integer=True)
        self.dtype, self.seed = dtype, seed
        self.engine = Engine(self.lm, dtype, max_prompt_length=self.max_length, tools=tools)
        names = "|".join(map(re.escape, self.lm.tokenizer.special_tokens))
        self._special_token_pattern = re.compile(f"{SPECIAL_TOKEN_MARKER}({names})")

    @property
    def eot_token_id(self) -> int:
        """BOS, which separates documents."""
        return self.lm.tokenizer.start_token_id

    @property
    def tokenizer_name(self) -> str:
        """Identifies the tokenizer in the harness's cache of requests."""
        return f"keras_nanochat_{compute_fingerprint(self.lm.tokenizer.get_ordinary_tokens())}"

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: object
    ) -> list[int]:
        """Returns the ids of `string`, after BOS unless `add_special_tokens` is False."""
        tokenizer = self.lm.tokenizer
        ids = [] if add_special_tokens is False else [self.eot_token_id]
        for index, text in enumerate(self._special_token_pattern.split(string)):
            ids += [tokenizer.token_to_id(text)] if index % 2 else tokenizer.encode(text)
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns the prompt for a new reply, or else for continuing the last one, without BOS."""
        tokenizer = self.lm.tokenizer
        ids = tokenizer.render_conversation(chat_history)[0][1:]
        if add_generation_prompt:
            ids.append(tokenizer.token_to_id("<|assistant_start|>"))
        elif ids[-1] == tokenizer.end_token_id:
            ids.pop()
        texts = []
        for is_special, group in itertools.groupby(ids, tokenizer.special_token_ids.__contains__):
            if is_special:
                texts += [SPECIAL_TOKEN_MARKER + tokenizer.id_to_token(token) for token in group]
            else:
                texts.append(tokenizer.decode(list(group)))
        return "".join(texts)

    def _encode_pair(self, context: str, continuation: str) -> TokenPair:
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if continuation and not continuation_ids:  # It merged into the context's last token.
            ids = self.tok_encode(context + continuation)
            return ids[:-1], ids[-1:]
        return context_ids, continuation_ids

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: object,
    ) -> list[tuple[float, bool]]:
        return self._score_pairs([request[1:] for request in requests], disable_tqdm)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Returns the log-likelihood of each text, from windows of `max_length` tokens."""
        windows = []
        for request in requests:
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            pairs = harness_utils.get_rolling_token_windows(
                ids, self.eot_token_id, self.max_length, context_len=1
            )
            windows.append(list(map(harness_utils.make_disjoint_window, pairs)))
        scores = iter(self._score_pairs(list(itertools.chain(*windows)), disable_tqdm))
        return [float(sum(next(scores)[0] for _ in pairs)) for pairs in windows]

    def _score_pairs(
        self, pairs: Sequence[TokenPair], disable_tqdm: bool
    ) -> list[tuple[float, bool]]:
        """Returns each continuation's log-likelihood, and whether greedy decoding produces it."""
        results = [(0.0, True)] * len(pairs)  # that of an empty continuation
        groups: dict[tuple[int, ...], dict[int, ScoringRequest]] = collections.defaultdict(dict)
        for index, (context, continuation) in enumerate(pairs):
            if len(continuation) > self.max_length:
                raise ValueError(
                    f"A continuation has {len(continuation):,} tokens, which exceeds "
                    f"max_length={self.max_length}. Increase max_length, or omit the task."
                )
            if continuation:
                ids = (context + continuation)[-self.max_length - 1 :]
                start = len(ids) - len(continuation)
                groups[tuple(ids[:start])][index] = ScoringRequest(ids, start)
        batches = list(itertools.batched(groups.values(), CONTEXT_BATCH_SIZE))
        for batch in tqdm(batches, "Scoring batches of contexts", disable=disable_tqdm):
            examples = [list(group.values()) for group in batch]
            scores = itertools.chain(*score_continuations(self.lm, examples, self.dtype))
            for index, score in zip(itertools.chain(*batch), scores, strict=True):
                results[index] = -score.loss * len(pairs[index][1]), score.greedy
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Returns each context's continuation, up to a stop string, BOS or the end of a reply."""
        groups = collections.defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        for indices in tqdm(groups.values(), "Generating", disable=disable_tqdm):
            contexts = [requests[index].args[0] for index in indices]
            replies = self._generate_texts(contexts, requests[indices[0]].args[1])
            for index, text in zip(indices, replies, strict=True):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def _generate_texts(self, contexts: Sequence[str], gen_kwargs: dict) -> list[str]:
        reply_length = min(DEFAULT_REPLY_LENGTH, self.max_length // 2)
        options = normalize_gen_kwargs(gen_kwargs, reply_length)
        if unsupported := sorted(options.keys() - GENERATION_KEYS):
            raise ValueError(f"generation_kwargs {unsupported} are not supported. Remove them.")
        max_new_tokens = options["max_gen_toks"]
        # A larger max_gen_toks gets only the tokens that the prompt leaves.
        kept_count = self.max_length - min(max_new_tokens, reply_length) - 1  # after BOS
        texts = [self.tok_encode(context, add_special_tokens=False) for context in contexts]
        prompts = [[self.eot_token_id, *ids[max(0, len(ids) - kept_count) :]] for ids in texts]
        limits = [min(max_new_tokens, self.max_length - len(ids)) for ids in prompts]
        if max(map(len, texts)) > kept_count or min(limits) < max_new_tokens:
            logger.warning(
                f"With max_length={self.max_length}, {sum(len(x) > kept_count for x in texts)} of "
                f"{len(texts)} prompts are truncated on the left, and the shortest reply limit is "
                f"{min(limits)} of max_gen_toks={max_new_tokens}."
            )
        completions = self.engine.generate(
            prompts,
            limits,
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0,
            top_k=options.get("top_k"),
            top_p=options.get("top_p"),
            seed=self.seed,
        )
        replies = (str(detokenize_reply(self.lm.tokenizer, ids)) for ids in completions)
        return [postprocess_generated_text(reply, options["until"], None) for reply in replies]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
