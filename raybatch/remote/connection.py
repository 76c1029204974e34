"""The HTTP connection to a Ray dashboard."""

import logging
import os
import ssl
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from ray.exceptions import AuthenticationError

from raybatch import upstream
from raybatch.errors import Refused, describe, refusing
from raybatch.remote.backend import LoginRejected, Unreachable
from raybatch.remote.login import Login
from raybatch.runtime.credentials import is_loopback

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_TRIES = 5
_TIMEOUTS = (10, 120)  # to connect, and between two bytes
_WORTH_A_RETRY = (429, 502, 503, 504)
_OVERRIDING_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


class _TransientError(Exception):
    """A request failed in a way that is worth a retry."""


class Connection:
    """CodeFlare's RayJobClient for one dashboard, with the time-outs, retries and plain errors that it lacks."""

    def __init__(self, address: str, token: str | None, verify: str | bool) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise Refused("The address must be the URL of a Ray dashboard, such as https://host, with no credentials.")
        self.address = address.partition("#")[0].rstrip("/")  # a browser's bar shows /#/overview
        token = (token or "").strip().removeprefix("Bearer ")
        if not (token.isascii() and token.isprintable()):
            raise Refused("The token holds a line break or another character that no token has.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._login = Login.that_gave(token)
        self._verify = verify
        if isinstance(verify, str):
            with refusing(f"Cannot use {verify} as a CA certificate", OSError):
                ssl.create_default_context(cafile=verify)
        if verify is False:
            log.warning("TLS verification is off: anyone on the way to %s can read the token.", self.address)
        if token and url.scheme == "http" and not is_loopback(url.hostname):
            log.warning("The token goes to %s unencrypted. Use https://.", self.address)

    def get(self, route: str) -> Any:
        """Return the JSON at one of the dashboard's routes."""
        send = partial(requests.get, self.address + route, verify=self._verify)
        try:
            return self._send(send).json()
        except requests.JSONDecodeError:
            raise Refused(f"{self.address} does not answer as a Ray dashboard does.") from None

    @cached_property
    def jobs(self) -> Any:
        """The RayJobClient, with its requests routed through this connection."""
        client = self._retried(self._connect)
        upstream.route_requests(client, self._send)
        return client

    def _connect(self) -> object:
        self.get("/api/version")  # the constructor asks too, with no time-out and no plain error
        # These would get the job and the token instead.
        hidden = {name: os.environ.pop(name) for name in _OVERRIDING_VARIABLES if name in os.environ}
        try:
            return upstream.codeflare().RayJobClient(self.address, headers=dict(self._headers), verify=self._verify)
        except OSError as error:
            raise _TransientError(describe(error)) from None
        finally:
            os.environ.update(hidden)

    def _send(self, send: Callable[..., requests.Response]) -> requests.Response:
        """Send a request with retries. If the token is rejected, try once more with a renewed login."""
        try:
            return self._retried(partial(self._send_once, send))
        except LoginRejected:
            if not (self._login and self._login.renew()):
                raise
        self._headers = self._login.headers()
        return self._retried(partial(self._send_once, send))

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request

    def _retried(self, call: Callable[[], _Result]) -> _Result:
        is_transient = tenacity.retry_if_exception_type(_TransientError)
        stop = tenacity.stop_after_attempt(_TRIES)
        retrying = tenacity.Retrying(retry=is_transient, wait=tenacity.wait_exponential(0.5), stop=stop, reraise=True)
        try:
            return retrying(call)
        except _TransientError as cause:
            raise Unreachable(f"Cannot reach {self.address}: {cause}, after {_TRIES} tries.") from None

    def _send_once(self, send: Callable[..., requests.Response]) -> requests.Response:
        try:
            response = send(timeout=_TIMEOUTS, allow_redirects=False, auth=self._add_token if self._headers else None)
        except AuthenticationError:
            raise self._not_authenticated("it refused the request") from None
        except requests.RequestException as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Give its CA's file as --ca-cert."
                raise Refused(f"The TLS certificate of {self.address} is not trusted. {advice}") from None
            raise _TransientError(type(error).__name__) from None
        if response.status_code in _WORTH_A_RETRY:
            raise _TransientError(f"HTTP {response.status_code}")
        if response.status_code in (401, 403) or response.is_redirect:
            raise self._not_authenticated(f"HTTP {response.status_code}")
        if response.ok and "text/html" in response.headers.get("Content-Type", ""):
            raise self._not_authenticated("it sent a web page, such as a login form")
        return response

    def _not_authenticated(self, sign: str) -> LoginRejected:
        advice = "The token may have expired; get a new one" if self._headers else "Set RAYBATCH_TOKEN"
        return LoginRejected(f"Authentication failed at {self.address} ({sign}). {advice}, as from 'oc whoami -t'.")
