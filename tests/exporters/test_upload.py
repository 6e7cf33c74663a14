import base64
import hashlib
import json

import pytest
from fake_hub import COMMIT, HubRequestHandler, connect_to_hub
from helpers import UPSTREAM_CHECKPOINT
from kagglesdk import kaggle_env

import keras_nanochat as kn
from keras_nanochat.cli.main import main

pytestmark = pytest.mark.one_backend
KAGGLE_HANDLE = "kaggle://me/chat/transformers/d4"


class UploadRequestHandler(HubRequestHandler):
    """Adds the upload routes of the Hugging Face Hub and of Kaggle."""

    def build_listing(self, repository_type, *parts):
        body = super().build_listing(repository_type, *parts)
        if body is None or "tree" in parts:
            return body
        is_private = self.server.is_private["/".join(parts[:2])]
        return json.dumps(json.loads(body) | {"private": is_private}).encode()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, reply = 401, {"error": "Invalid credentials"}
        if self.server.accepts_credentials:
            status, reply = (self.handle_kaggle if "/v1/" in self.path else self.handle_hub)(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def handle_hub(self, body):
        server, endpoint = self.server, self.server.environment["HF_ENDPOINT"]
        if self.path.endswith("/repos/create"):
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            status = 409 if name in server.repositories else 200
            server.repositories.setdefault(name, {})
            server.is_private.setdefault(name, request.get("visibility") == "private")
            return status, {"url": f"{endpoint}/{name}"}
        if "/preupload/" in self.path:
            options = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [file | options for file in json.loads(body)["files"]]}
        if "/commit/" not in self.path:
            return 200, {}
        files = server.repositories[name := "/".join(self.path.split("/")[3:5])]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"commitUrl": f"{endpoint}/{name}/commit/{COMMIT}", "commitOid": COMMIT}

    def handle_kaggle(self, body):
        server, method = self.server, self.path.rpartition("/")[2]
        if self.command == "PUT":
            server.repositories.setdefault("kaggle", {})[method] = body
            return 200, {}
        request = json.loads(body)
        if method == "GetModel":
            is_private = server.is_private.get("kaggle")
            return (404, {}) if is_private is None else (200, {"isPrivate": is_private})
        if method == "CreateModel":
            server.is_private["kaggle"] = request["isPrivate"]
        if method == "StartBlobUpload":
            url = f"{server.environment['HF_ENDPOINT']}/v1/{request['name']}"
            return 200, {"token": request["name"], "createUrl": url}
        return 200, {}


@pytest.fixture
def server(hub, monkeypatch):
    connect_to_hub(hub, monkeypatch)
    hub.RequestHandlerClass, hub.is_private, hub.accepts_credentials = (
        UploadRequestHandler,
        {},
        True,
    )
    for environment in kaggle_env.KaggleEnv:
        monkeypatch.setitem(
            kaggle_env._env_to_endpoint, environment, hub.environment["HF_ENDPOINT"]
        )
    for name in ("HF_TOKEN", "KAGGLE_USERNAME", "KAGGLE_KEY"):
        monkeypatch.setenv(name, "test")
    return hub


@pytest.fixture(scope="module")
def lm():
    return kn.from_preset(UPSTREAM_CHECKPOINT)


@pytest.mark.parametrize("format", ["transformers", "keras", "nanochat"])
def test_push_uploads_only_the_model_privately(server, lm, tmp_path, format):
    (out := tmp_path / "out").mkdir()
    (out / "secret.txt").write_text("secret")
    summary = kn.export(lm, out, format, push="me/chat")
    assert summary["private"] and server.is_private == {"me/chat": True}
    files = server.repositories["me/chat"]
    assert "README.md" in files and "secret.txt" not in files
    assert not [name for name, content in files.items() if bytes(tmp_path) in content]
    copy = kn.from_preset("hf://me/chat")
    assert copy.backbone.architecture == lm.backbone.architecture
    assert float(copy.backbone.entry.smear_lambda) == float(lm.backbone.entry.smear_lambda)


def test_second_push_replaces_the_export_and_keeps_an_edited_card(server, lm):
    kn.export(lm, format="keras", push="hf://me/chat")
    files = server.repositories["me/chat"]
    files |= {"README.md": b"My card", "notes.txt": b"notes"}
    assert kn.export(lm, push="me/chat").keys() == {"trust_remote_code", "url", "private"}
    assert "model.weights.h5" not in files
    assert (files["README.md"], files["notes.txt"]) == (b"My card", b"notes")
    hashes = json.loads(files["keras_nanochat_export.json"])["sha256"]
    assert hashes["model.safetensors"] == hashlib.sha256(files["model.safetensors"]).hexdigest()


def test_push_rejects_public_repository_and_foreign_files(server, lm):
    server.repositories["me/other"], server.is_private["me/other"] = {"config.json": b"{}"}, False
    with pytest.raises(PermissionError, match="is public, so nothing was uploaded"):
        kn.export(lm, push="me/other")
    with pytest.raises(FileExistsError, match=r"config\.json, which keras_nanochat did not upload"):
        kn.export(lm, push="me/other", public=True)
    assert server.repositories["me/other"] == {"config.json": b"{}"}
    assert not kn.export(lm, push="me/new", public=True)["private"]


def test_push_to_kaggle_is_private(server, lm, tmp_path):
    assert kn.export(lm, tmp_path / "out", push=KAGGLE_HANDLE)["private"]
    expected = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert server.repositories.pop("kaggle") == expected and server.is_private["kaggle"]
    server.is_private["kaggle"] = False
    with pytest.raises(PermissionError, match="is public"):
        kn.export(lm, push=KAGGLE_HANDLE)
    with pytest.raises(OSError, match="not a valid ModelFramework"):
        kn.export(lm, push="kaggle://me/chat/unknown/d4", public=True)
    assert not server.repositories


@pytest.mark.parametrize("handle", ["me/chat", KAGGLE_HANDLE])
def test_rejected_credentials_name_the_login(server, lm, handle):
    server.accepts_credentials = False
    with pytest.raises(OSError, match=r"(?s)Could not upload to .*401.*login"):
        kn.export(lm, push=handle)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Pass --out DIRECTORY, --push"),
        (["--push=chat"], "must be OWNER/NAME"),
        (["--push=kaggle://me/chat"], "must be OWNER/NAME"),
        (["--out=a", "--public"], "Add --push"),
        (["--out=hf://me/chat"], "use --push"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["export", "nanochat_demo", *flags])
    assert message in capsys.readouterr().err
