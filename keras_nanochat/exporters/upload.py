"""Uploads to the Hugging Face Hub and to Kaggle, which are private unless requested otherwise."""

from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import kagglehub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from keras_nanochat.exporters.common import CARD_FILE
from keras_nanochat.formats.writing import ownership
from keras_nanochat.utils.logging import logger


def upload_directory(directory: Path, handle: str, public: bool) -> dict[str, str | bool]:
    """Uploads an export directory. Returns its `url`, and whether it is `private`."""
    scheme, _, name = handle.rpartition("://")
    upload = _upload_to_kaggle if scheme == "kaggle" else _upload_to_hub
    try:
        url, is_private = upload(directory, name, public)
    except (FileExistsError, PermissionError):
        raise
    except Exception as error:  # The clients' errors have no common base class.
        hint = "Check the name and the connection, and run `hf auth login` or `kagglehub.login()`."
        raise OSError(f"Could not upload to {handle}: {error}\n{hint}") from error
    if public and is_private:
        logger.warning(f"{handle} is private. Change its visibility in the settings at {url}.")
    return {"url": url, "private": is_private}


def _check_visibility(name: str, is_private: bool, public: bool) -> None:
    if not (is_private or public):
        raise PermissionError(
            f"{name} is public, so nothing was uploaded. Pass --public, or another repository."
        )


def _upload_to_hub(directory: Path, repository: str, public: bool) -> tuple[str, bool]:
    """Replaces any earlier export in one commit."""
    api = huggingface_hub.HfApi()
    url = api.create_repo(repository, private=not public, exist_ok=True)
    info = api.model_info(repository)
    _check_visibility(repository, bool(info.private), public)

    def download_file(name: str) -> Path:
        return Path(api.hf_hub_download(repository, name, revision=info.sha))

    remote_names = {sibling.rfilename for sibling in info.siblings or ()}
    hashes, names = {}, {path.as_posix() for path in ownership.list_files(directory)}
    if ownership.EXPORT_MANIFEST_FILE in remote_names:
        hashes = ownership.read_export_manifest(download_file(ownership.EXPORT_MANIFEST_FILE))
    if CARD_FILE in remote_names:
        card_hash = ownership.compute_file_hash(download_file(CARD_FILE))
        if hashes.pop(CARD_FILE, None) != card_hash:
            logger.warning(
                f"{repository} keeps its {CARD_FILE}, which was written or edited there."
            )
            names.remove(CARD_FILE)
    own_names = {*hashes, ownership.EXPORT_MANIFEST_FILE, CARD_FILE}
    if conflicts := sorted((names & remote_names) - own_names):
        raise FileExistsError(
            f"{repository} has {', '.join(conflicts)}, which keras_nanochat did not upload. "
            "Nothing was uploaded. Choose another repository, or delete those files."
        )
    api.create_commit(
        repository,
        [
            *(CommitOperationAdd(name, directory / name) for name in sorted(names)),
            *map(CommitOperationDelete, sorted((hashes.keys() & remote_names) - names)),
        ],
        commit_message="Upload a model with keras_nanochat",
        parent_commit=info.sha,
    )
    return str(url), bool(info.private)


def _is_private_on_kaggle(owner: str, model: str) -> bool:
    """Returns True also for an absent model, which kagglehub creates as private."""
    from kagglesdk.models.types.model_api_service import ApiGetModelRequest

    request = ApiGetModelRequest()
    request.owner_slug, request.model_slug = owner, model
    try:
        with kagglehub.clients.build_kaggle_client() as client:
            return client.models.model_api_client.get_model(request).is_private
    except OSError as error:  # the base class of the errors of `requests`
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return True
        raise


def _upload_to_kaggle(directory: Path, repository: str, public: bool) -> tuple[str, bool]:
    """Adds a version, so earlier ones are kept."""
    handle = kagglehub.handle.parse_model_handle(repository)
    handle.framework_enum()  # kagglehub would reject an unknown framework only after the upload.
    is_private = _is_private_on_kaggle(handle.owner, handle.model)
    _check_visibility(repository, is_private, public)
    kagglehub.model_upload(repository, str(directory))
    return handle.to_url(), is_private
