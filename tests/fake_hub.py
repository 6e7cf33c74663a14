"""A loopback server that emulates the Hugging Face Hub API."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants, hf_api

from keras_nanochat.utils import downloads

COMMIT = "c" * 40


class HubRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.split("?")[0]
        repository, _, name = path.partition("/resolve/")
        files = self.server.repositories.get(repository.lstrip("/"), {})
        self.name, self.body = name.partition("/")[2], None
        if path.startswith(("/api/models/", "/api/datasets/")):
            self.body = self.build_listing(*path.split("/")[2:])
        elif self.name in files:
            self.body = files[self.name]
        status = 404 if self.body is None else 200
        if self.command == "GET" and (failures := self.server.failures.get(self.name)):
            status, self.name, self.body = failures.pop(0), "", None
        self.send_response(status)
        self.body = self.body or b""
        self.send_header("Content-Length", str(len(self.body)))
        self.send_header("ETag", f'"{hashlib.sha1(self.body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def build_listing(self, repository_type, *parts):
        repository = "/".join(parts[:2])
        prefix = "datasets/" if repository_type == "datasets" else ""
        if (files := self.server.repositories.get(prefix + repository)) is None:
            return None
        if "tree" in parts:
            entries = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in files.items()
            ]
            return json.dumps(entries).encode()
        siblings = [
            {"rfilename": name, "size": len(body), "blobId": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        info = {"id": repository, "sha": COMMIT, "siblings": siblings}
        return json.dumps(info | {"cardData": self.server.cards.get(repository)}).encode()

    def do_GET(self):
        self.do_HEAD()
        self.server.fetched.append(self.name)
        self.wfile.write(self.body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.repositories, server.fetched = {}, []
    server.failures = {}  # By file name, the HTTP statuses of its next downloads.
    server.cards = {}  # By repository, the metadata of its card.
    server.environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()


def connect_to_hub(server, monkeypatch):
    """Points this process's Hub client and download cache at `server`, with no retry backoff."""
    endpoint = server.environment["HF_ENDPOINT"]
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", server.environment["HF_HOME"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(downloads, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", server.environment["HF_HOME"])
