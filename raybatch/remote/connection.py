"""CodeFlare's RayJobClient, with the time-outs, retries and plain errors that it lacks."""

import logging
import os
import ssl
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError

from raybatch import upstream
from raybatch.errors import Refused, describe
from raybatch.remote.backend import Unreachable
from raybatch.runtime.credentials import is_loopback

log = logging.getLogger(__name__)

_TRIES = 5
_TIMEOUTS = (10, 120)  # to connect, and between two bytes
_WORTH_A_RETRY = (429, 502, 503, 504)
_OVERRIDING_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


class Connection:
    def __init__(self, address: str, token: str | None, verify: str | bool) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise Refused("The address must be the URL of a Ray dashboard, such as https://host, with no credentials.")
        self.address = address.partition("#")[0].rstrip("/")  # a browser's bar shows /#/overview
        token = (token or "").strip().removeprefix("Bearer ")
        if not (token.isascii() and token.isprintable()):
            raise Refused("The token holds a line break or another character that no token has.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._verify = verify
        if isinstance(verify, str):
            try:
                ssl.create_default_context(cafile=verify)
            except OSError as error:
                raise Refused(f"Cannot use {verify} as a CA certificate: {describe(error)}") from None
        if verify is False:
            log.warning("TLS verification is off: anyone on the way to %s can read the token.", self.address)
        if token and url.scheme == "http" and not is_loopback(url.hostname):
            log.warning("The token goes to %s unencrypted. Use https://.", self.address)

    def get(self, route: str) -> Any:
        send = partial(requests.get, self.address + route, headers=self._headers, verify=self._verify)
        try:
            return self._send(send).json()
        except requests.JSONDecodeError:
            raise Refused(f"{self.address} does not answer as a Ray dashboard does.") from None

    @cached_property
    def jobs(self) -> Any:
        connect = upstream.codeflare().RayJobClient
        for tries_left in reversed(range(_TRIES)):
            self.get("/api/version")  # the constructor asks too, with no time-out and no plain error
            with mock.patch.dict(os.environ):
                for name in _OVERRIDING_VARIABLES:  # these would get the job and the token instead
                    os.environ.pop(name, None)
                try:
                    client = connect(self.address, headers=dict(self._headers), verify=self._verify)
                except OSError as error:
                    if not tries_left:
                        raise Unreachable(f"Cannot reach {self.address}: {describe(error)}") from None
                    continue
            upstream.route_requests(client, self._send)
            return client

    def _send(self, send: Callable[..., requests.Response]) -> requests.Response:
        for tries in range(_TRIES):
            time.sleep(0.25 * 2**tries if tries else 0)
            try:
                response = send(timeout=_TIMEOUTS, allow_redirects=False)
            except AuthenticationError:
                raise self._not_authenticated("it refused the request") from None
            except requests.RequestException as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise Refused(
                        f"The TLS certificate of {self.address} is not trusted. Give its CA's file as --ca-cert."
                    ) from None
                cause = type(error).__name__
                continue
            cause = f"HTTP {response.status_code}"
            if response.status_code in _WORTH_A_RETRY:
                continue
            if response.status_code in (401, 403) or response.is_redirect:
                raise self._not_authenticated(cause)
            if response.ok and "text/html" in response.headers.get("Content-Type", ""):
                raise self._not_authenticated("it sent a web page, such as a login form")
            return response
        raise Unreachable(f"Cannot reach {self.address}: {cause}, after {_TRIES} tries.")

    def _not_authenticated(self, sign: str) -> Refused:
        advice = "The token may have expired; get a new one" if self._headers else "Set RAYBATCH_TOKEN"
        return Refused(f"Authentication failed at {self.address} ({sign}). {advice}, as from 'oc whoami -t'.")
