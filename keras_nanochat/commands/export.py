"""The `export` command."""

import os
import tempfile
from pathlib import Path

from keras_nanochat import backends
from keras_nanochat.causal_lm import NanochatCausalLM
from keras_nanochat.config.commands.inference import ExportFormat, ExportSettings
from keras_nanochat.exporters import common, nanochat, transformers, upload
from keras_nanochat.formats import transformers_layout
from keras_nanochat.formats.writing import ownership
from keras_nanochat.run_store import layout, model_loading, report

type Summary = dict[str, str | bool]


def export(
    model: model_loading.ModelSource,
    out: str | os.PathLike | None = None,
    format: ExportFormat | None = None,
    push: str | None = None,
    public: bool = False,
    step: int | None = None,
) -> Summary:
    """Writes or uploads a model and its tokenizer, with any LoRA adapters merged.

    Args:
        model: A `NanochatCausalLM`, or anything that `from_preset` loads.
        out: The output directory. No file from another program is overwritten.
        format: "nanochat" (upstream's cache), "transformers" or "keras" (a keras-hub preset).
            Defaults to "transformers" with `push`, and otherwise to "nanochat".
        push: "OWNER/NAME" on the Hugging Face Hub, or "kaggle://OWNER/MODEL/FRAMEWORK/VARIATION".
            A new repository is private.
        public: Whether to create a public Hugging Face repository, or to allow any public one.
        step: The step of an upstream checkpoint. Defaults to the latest.

    Returns:
        For "nanochat", the paths `checkpoint` and `NANOCHAT_BASE_DIR`, and upstream's `source`
        argument: "base" or "sft". For the others, the path `model`, and for "transformers" whether
        loading needs `trust_remote_code`. An upload adds its `url`, and whether it is `private`.

    Example:
    ```python
    print(kn.export("nanochat_demo", "exported")["checkpoint"])
    print(kn.export("nanochat_demo", "exported_model", format="transformers")["model"])
    ```
    """
    name, out = model_loading.get_model_name(model), None if out is None else Path(out).expanduser()
    ExportSettings(model=name, out=out, format=format, push=push, public=public, step=step)
    format = format or ("transformers" if push else "nanochat")
    lm, scores = model_loading.load_for_training(model, step), _read_scores(name)
    summary = _write_files(lm, out, format, scores) if out else {}
    if push:  # A separate copy holds only the model's files, whatever else is in `out`.
        with tempfile.TemporaryDirectory() as temporary_name:
            details = _write_files(lm, directory := Path(temporary_name), format, scores)
            summary |= {k: v for k, v in details.items() if k in ("source", "trust_remote_code")}
            if backends.distributed.is_primary_process():
                common.write_model_card(directory, lm, format, scores)
                ownership.write_export_manifest(directory)
                summary |= upload.upload_directory(directory, push, public)
    return summary


def _write_files(
    lm: NanochatCausalLM, directory: Path, format: ExportFormat, scores: common.Scores
) -> Summary:
    if format == "nanochat":
        checkpoint = str(nanochat.export_nanochat(lm, directory))
        source = "sft" if lm.is_chat_model else "base"
        return {"checkpoint": checkpoint, "NANOCHAT_BASE_DIR": str(directory), "source": source}
    if format == "keras":
        lm.save_to_preset(directory)
        return {"model": str(directory)}
    transformers.export_transformers(lm, directory, scores)
    is_native = transformers_layout.fits_native_class(lm.backbone.architecture)
    return {"model": str(directory), "trust_remote_code": not is_native}


def _read_scores(model_name: str) -> common.Scores:
    """Returns the scores of a finished run's last step, and those that `eval` added to it."""
    stored_model = model_loading.find_stored_model(model_name)
    directory = isinstance(stored_model, Path) and layout.find_run_directory(stored_model)
    if not directory:
        return {}
    *_, record = {}, *report.read_records(directory)
    names = [name for name in record if name in ("val_bpb", "val_reward") or "pass@" in name]
    return {name: {"score": record[name]} for name in names} | report.read_scores(directory)
