"""The time from starting `chat -p` to its first output, with warm caches."""

import os
import subprocess
import sys

import models
from harness import COMMAND, UPSTREAM_VARIANTS, Job, Measurements, measure_seconds

CASES = {"d4": 4, "d12": 12}
VARIANTS = (*UPSTREAM_VARIANTS, "jax", "torch")


def run_workload(job: Job) -> Measurements:
    model = models.prepare_model_directory(job, job.case) / "model"
    command, reply_prefix = [*COMMAND, "chat", model], b""
    if job.runtime == "upstream":
        command, reply_prefix = [sys.executable, "-m", "scripts.chat_cli"], b"Assistant: "

    def wait_for_reply() -> None:
        with subprocess.Popen([*command, "-p", "Hello"], stdout=subprocess.PIPE) as process:
            stdout = b""
            while not (reply_prefix in stdout and stdout.split(reply_prefix or None)[-1:] > [b""]):
                if not (chunk := os.read(process.stdout.fileno(), 4096)):
                    raise OSError("The command printed no reply.")
                stdout += chunk
            process.kill()

    return {"seconds": measure_seconds(wait_for_reply, 3)}
