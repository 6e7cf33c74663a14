"""Which requests are served: the `Host`, `Origin` and API key checks."""

import fnmatch
import ipaddress
import re
import secrets
import threading

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from keras_nanochat.config.commands.serve import ServeSettings, is_loopback
from keras_nanochat.server.schemas import APIError

_HOST_HEADER = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?")
PAGE_PATHS = re.compile(r"/|/static/[\w.-]+")  # The web chat's files hold no secret.


class AccessPolicy:
    """Keeps other websites and other machines away from the API.

    The `Host` check stops DNS rebinding, and the `Origin` check stops cross-site requests.

    Attributes:
        notebook_token: A random secret that replaces all three checks, once it is issued. A
            notebook's proxy sends unpredictable `Host` and `Origin` headers. Browsers never attach
            the token by themselves, so no other website can send it.
        page_requested: Set by each request for the web chat, once that token is issued.
    """

    def __init__(self, settings: ServeSettings) -> None:
        self.settings, self.api_key = settings, settings.get_api_key()
        self.notebook_token: str | None = None
        self.page_requested = threading.Event()

    def issue_notebook_token(self) -> str:
        """Returns the token, which is valid until the server stops."""
        self.notebook_token = self.notebook_token or secrets.token_urlsafe()
        return self.notebook_token

    def check_request(self, path: str, headers: Headers) -> None:
        """Raises APIError unless the request may be served."""
        # The web chat sends X-API-Key, because a notebook's proxy may consume Authorization.
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        key = headers.get("x-api-key") or (bearer_token if scheme.lower() == "bearer" else "")
        is_page = PAGE_PATHS.fullmatch(path)
        if self.notebook_token and is_page:
            self.page_requested.set()
            return
        if self.notebook_token and _is_equal(key, self.notebook_token):
            return
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_allowed_host(host):
            message = f"The Host {host!r:.100} is not allowed. Add its name to --allowed-hosts."
            raise APIError(403, message, code="invalid_host")
        if origin not in (
            None,
            f"http://{host}",
            f"https://{host}",
            *self.settings.allowed_origins,
        ):
            message = f"The Origin {origin!r:.100} is not allowed. Add it to --allowed-origins."
            raise APIError(403, message, code="invalid_origin")
        if self.api_key and not is_page and not _is_equal(key, self.api_key):
            message = "The API key is missing or incorrect. Send `Authorization: Bearer KEY`."
            raise APIError(401, message, code="invalid_api_key")

    def _is_allowed_host(self, header: str) -> bool:
        if not (match := _HOST_HEADER.fullmatch(header)):
            return False
        name, patterns = match[1].strip("[]"), (self.settings.host, *self.settings.allowed_hosts)
        if is_loopback(name) or any(fnmatch.fnmatchcase(name, x.lower()) for x in patterns):
            return True
        try:
            ipaddress.ip_address(name)  # Only a name can be rebound.
        except ValueError:
            return False
        return not is_loopback(self.settings.host)


class AccessMiddleware:
    """Applies a policy to every request, before its body is read."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self.app, self.policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.policy.check_request(scope["path"], Headers(scope=scope))
        except APIError as error:
            await error.build_response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def _is_equal(key: str, expected: str) -> bool:
    return secrets.compare_digest(key.encode(), expected.encode())
