"""ARC, MMLU, GSM8K and HumanEval, and their mean, ChatCORE."""

import contextlib
import itertools
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.data.tasks import gsm8k
from keras_nanochat.data.tasks.tasks import find_task_files, load_task
from keras_nanochat.evaluation import results
from keras_nanochat.evaluation.likelihood import ScoringRequest, score_continuations
from keras_nanochat.generation.detokenizer import detokenize_reply
from keras_nanochat.generation.engine import Engine
from keras_nanochat.tokenizer.messages import Reply
from keras_nanochat.trainer.rollouts import grade_completions

CHOICE_TASKS = ("arc_easy", "arc_challenge", "mmlu")
_CODE_BLOCK = re.compile(r"```(?:python)?\s*\n(.*?)\n```", re.DOTALL)
# The limits on HumanEval's programs, which are not a security sandbox.
CPU_TIMEOUT_SECONDS = 5  # The wall-clock timeout is twice this.
MAX_MEMORY_BYTES = 2**28
MAX_FILE_BYTES = 2**24
# A program that exits early, even with status 0, has not passed its tests.
SUCCESS_EXIT_STATUS = 93
_LIMITS = {"CPU": CPU_TIMEOUT_SECONDS, "AS": MAX_MEMORY_BYTES, "FSIZE": MAX_FILE_BYTES}
_LAUNCHER = f"""
import os, resource, sys
for name, limit in dict({_LIMITS}, NPROC=0, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
os.environ.clear()
exec(compile(sys.stdin.buffer.read(), "program", "exec"), dict(__name__="program"))
os._exit({SUCCESS_EXIT_STATUS})
"""


def run_program(program: str) -> bool:
    """Returns whether `program` completes in a subprocess with an empty environment and cwd."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _LAUNCHER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=directory,
            env={},
            start_new_session=True,
        ) as process,
    ):
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(program.encode(errors="replace"), 2 * CPU_TIMEOUT_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode == SUCCESS_EXIT_STATUS


def grade_gsm8k(problem: Mapping[str, Any], reply: str) -> bool:
    """Returns whether `reply` and the reference answer have the same number after `####`."""
    return gsm8k.match_answers(reply, problem["answer"])


def grade_humaneval(problem: Mapping[str, Any], reply: str) -> bool:
    """Returns whether `reply`, or its first code block, passes the problem's tests."""
    lines = map(str.strip, problem["messages"][0]["content"].splitlines())
    imports = itertools.takewhile(lambda x: not x or x.startswith(("import ", "from ", "#")), lines)
    code = (block[1] if (block := _CODE_BLOCK.search(reply)) else reply).strip()
    check = f"check({problem['entry_point']})"
    return run_program("\n".join([*imports, code, "", problem["test"], check]))


GRADERS = {"gsm8k": grade_gsm8k, "humaneval": grade_humaneval}
CHAT_TASKS = (*CHOICE_TASKS, *GRADERS)


def generate_replies(
    lm: NanochatCausalLM, problems: Sequence, dtype: str | None = None, **settings: Any
) -> list[Reply]:
    """Returns the decoded samples of `Engine.generate`, with no limit on the prompt length."""
    prompts = [lm.tokenizer.render_for_completion(problem) for problem in problems]
    completions = Engine(lm, dtype, max_prompt_length=math.inf).generate(prompts, **settings)
    return [detokenize_reply(lm.tokenizer, completion) for completion in completions]


def _grade_choices(lm: NanochatCausalLM, problems: Sequence, dtype: str | None) -> list[bool]:
    """Returns, for each problem, whether the correct letter has the lowest loss."""
    examples = []
    for problem in problems:
        prompt = lm.tokenizer.render_for_completion(problem)
        letters = map(lm.tokenizer.encode, problem["letters"])
        examples.append([ScoringRequest(prompt + letter, len(prompt)) for letter in letters])
    indices = (np.argmin([x.loss for x in xs]) for xs in score_continuations(lm, examples, dtype))
    pairs = zip(problems, indices, strict=True)
    return [problem["letters"][i] == problem["messages"][1]["content"] for problem, i in pairs]


class ChatTasks:
    """The test problems of the chat tasks, loaded and validated before any model is run.

    Args:
        limits: Maps each task name to its maximum number of problems, or -1 for all.
        data: A local directory of tasks. If None, they are downloaded from the Hugging Face Hub.
        allow_code_execution: Whether HumanEval may execute generated programs.
    """

    def __init__(
        self, limits: Mapping[str, int], data: str | os.PathLike | None, allow_code_execution: bool
    ) -> None:
        if "humaneval" in limits and not allow_code_execution:
            raise ValueError(
                "HumanEval executes generated code with your permissions and network access. "
                "Pass --allow-code-execution to accept that, or omit the task."
            )
        if "humaneval" in limits and not run_program("import math"):
            raise OSError("HumanEval cannot run Python with resource limits. Omit it or use Linux.")
        self.tasks = {name: load_task(name, "test", data, limit) for name, limit in limits.items()}
        files = [tuple(find_task_files(name, "test", data)) for name in limits] if data else []
        if len(set(files)) < len(files):
            raise ValueError(
                f"data={data} gives several of the tasks {', '.join(limits)} the same file. Name "
                "one task, or pass a directory with a subdirectory for each."
            )

    def evaluate_tasks(
        self, lm: NanochatCausalLM, mean: bool, dtype: str | None = None, **settings: Any
    ) -> Iterator[tuple[str, results.EvaluationResult]]:
        """Yields each task's pass@k result, and then `chatcore` if `mean` is True."""
        task_results, settings = [], {"max_new_tokens": 512, "temperature": 0} | settings
        for name, (problems, is_partial) in self.tasks.items():
            if name in CHOICE_TASKS:
                # Upstream uses 1/4, although a few of ARC's problems have three or five choices.
                choice_count = statistics.mode(len(problem["letters"]) for problem in problems)
                outcomes, baseline = _grade_choices(lm, problems, dtype), 1 / choice_count
            else:
                thread_count = (os.cpu_count() or 1) if name == "humaneval" else 1
                replies = generate_replies(lm, problems, dtype, **settings)
                grades = grade_completions(GRADERS[name], problems, replies, thread_count)
                outcomes, baseline = list(map(any, grades)), 0.0
            task_results.append(results.compute_accuracy(outcomes, baseline, is_partial))
            yield name, task_results[-1]
        if mean:
            yield "chatcore", results.compute_centered_mean(task_results, len(CHAT_TASKS))
