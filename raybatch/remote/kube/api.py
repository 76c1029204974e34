"""A client for one namespace of the Kubernetes API, with plain JSON and plain errors, and the user's login.

CodeFlare's own calls log an error and return None, and the typed client refuses a field that is newer than itself.
"""

import json
import logging
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urlencode

import urllib3
from kubernetes import client, config

from raybatch.datatypes import Fields, Row
from raybatch.errors import Refused, describe
from raybatch.remote.backend import LoginRejected, Unreachable

log = logging.getLogger(__name__)


class KubeLogin:
    """The user's Kubernetes login, which 'oc login' may renew while a client waits."""

    def __init__(self, settings: client.Configuration, context: str | None) -> None:
        """Keep a client's settings. Without a `context`, they are those of the pod's own service account."""
        self.settings = settings
        self._context = context

    @classmethod
    def found(cls) -> "KubeLogin":
        """Return the login of the kubeconfig or, failing that, of the pod's service account."""
        try:
            return cls._of_the_kubeconfig()
        except Exception as error:  # a file that a person has edited can fail in any way
            cause = describe(error, 200).rstrip(".")
        with suppress(config.ConfigException):
            config.load_incluster_config(settings := client.Configuration())
            return cls(settings, None)
        raise Refused(f"There is no Kubernetes login here ({cause}). Run 'oc login', or set KUBECONFIG.")

    @classmethod
    def for_token(cls, token: str) -> "KubeLogin | None":
        """Return the kubeconfig's login if this token came from it, as from 'oc whoami -t'.

        No other token is renewed, since another server must never get the kubeconfig's token unasked.
        """
        with suppress(Exception):
            if token and token in _kubeconfig_text():  # loading may run a program, or open a browser
                login = cls._of_the_kubeconfig()
                return login if list(login.headers().values()) == [f"Bearer {token}"] else None
        return None

    @classmethod
    def _of_the_kubeconfig(cls, context: str | None = None) -> "KubeLogin":
        context = context or config.list_kube_config_contexts(_kubeconfig())[1]["name"]
        config.load_kube_config(_kubeconfig(), context, settings := client.Configuration())
        return cls(settings, context)

    @property
    def is_in_cluster(self) -> bool:
        return self._context is None

    def headers(self) -> dict[str, str]:
        token = self.settings.auth_settings().get("BearerToken", {}).get("value")
        return {"Authorization": token} if token else {}

    def renew(self) -> bool:
        """Switch to a newer login in the kubeconfig, and return whether there was one.

        The user may have logged in to another cluster meanwhile, and that login is not taken.
        """
        for context in (None, self._context):
            with suppress(Exception):  # 'oc login' may be writing the file
                new = self._of_the_kubeconfig(context)
                is_here = self.is_in_cluster or new.settings.host == self.settings.host
                if is_here and new.headers() and new.headers() != self.headers():
                    self.settings = new.settings
                    self._context = new._context
                    return True
        return False


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _kubeconfig_text() -> str:
    paths = filter(os.path.isfile, map(os.path.expanduser, _kubeconfig().split(os.pathsep)))
    return "".join(Path(path).read_text() for path in paths)


RAY, KUEUE = "ray.io", "kueue.x-k8s.io"
GROUPS = dict.fromkeys(("rayjobs", "rayclusters"), RAY)
GROUPS |= dict.fromkeys(("workloads", "localqueues", "clusterqueues", "workloadpriorityclasses"), KUEUE)
GROUPS |= {"selfsubjectreviews": "authentication.k8s.io", "selfsubjectaccessreviews": "authorization.k8s.io"}
_OF_NO_NAMESPACE = ("clusterqueues", "workloadpriorityclasses", "selfsubjectreviews", "selfsubjectaccessreviews")
_OPERATORS = {RAY: "KubeRay", KUEUE: "Kueue"}
_METHODS = {"get": "GET", "list": "GET", "create": "POST", "patch": "PATCH", "delete": "DELETE"}
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_RETRIES = urllib3.Retry(3, backoff_factor=0.3, status_forcelist=(429, 502, 503, 504), raise_on_status=False)


class NotFound(Refused):
    """The object, or its API group, does not exist."""


class AlreadyExists(Refused):
    """An object of that name exists."""


class Forbidden(Refused):
    """The user lacks a right. A quota or a policy that turns an object down gives a plain Refused."""


def right_to(verb: str, kind: str) -> str:
    return f"{verb} {kind}" + (f".{GROUPS[kind]}" if kind in GROUPS else "")


def name_of(thing: Row) -> str:
    return str(thing["metadata"]["name"])


def is_terminating(thing: Row) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def condition_of(thing: Row, kind: str, value: bool = True) -> Row | None:
    """Return an object's condition of that type, if it has this value."""
    conditions = (thing.get("status") or {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == kind and each.get("status") == str(value)), None)


class KubeApi:
    """The Kubernetes API of one namespace. A `kind` is a resource's plural name, such as "pods"."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    @cached_property
    def login(self) -> KubeLogin:
        found = KubeLogin.found()
        if not found.settings.verify_ssl:
            log.warning("Your kubeconfig turns TLS verification off for %s.", found.settings.host)
        return found

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        return client.ApiClient(self.login.settings).rest_client.pool_manager  # type: ignore[no-any-return]

    @cached_property
    def _versions(self) -> dict[str, str]:
        groups = json.loads(self._send("GET", "/apis", None, "the list of its APIs"))["groups"]
        return {each["name"]: "v1" if each["name"] == RAY else each["preferredVersion"]["version"] for each in groups}

    def has(self, group: str) -> bool:
        """Return whether the cluster serves this API group."""
        return group in self._versions

    def get(self, kind: str, name: str) -> Row | None:
        with suppress(NotFound):
            return dict(json.loads(self._call("get", kind, name)))
        return None

    def get_if_allowed(self, kind: str, name: str) -> Row:
        """Return an object, or an empty dict if it is absent or may not be read."""
        with suppress(Forbidden):
            return self.get(kind, name) or {}
        return {}

    def all(self, kind: str, **selectors: str) -> list[Row]:
        with suppress(NotFound):
            return list(json.loads(self._call("list", kind, query=selectors))["items"])
        return []

    def all_if_allowed(self, kind: str, **selectors: str) -> list[Row]:
        """List objects, or none if that is forbidden. This is for what only explains or improves something."""
        with suppress(Forbidden):
            return self.all(kind, **selectors)
        return []

    def log(self, pod: str, container: str) -> str:
        return self._call("get", "pods/log", pod, query={"container": container}).decode(errors="replace")

    def create(self, kind: str, thing: Row, is_dry_run: bool = False) -> Row:
        """Create an object, and return it as admitted. A dry run passes every check and webhook, and stores nothing."""
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if is_dry_run else {})
        return dict(json.loads(self._call("create", kind, body=thing, query=query)))

    def patch(self, kind: str, name: str, changes: Row) -> None:
        self._call("patch", kind, name, changes)

    def delete(self, kind: str, name: str, **options: object) -> None:
        with suppress(NotFound):
            self._call("delete", kind, name, options)

    def may(self, verb: str, kind: str) -> bool:
        """Return whether the user has this right in the namespace."""
        resource, _, part = kind.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "resource": resource, "subresource": part}
        review = {"spec": {"resourceAttributes": asked | {"group": GROUPS.get(resource, "")}}}
        return bool(self.create("selfsubjectaccessreviews", review)["status"]["allowed"])

    def _call(
        self, verb: str, kind: str, name: str = "", body: Row | None = None, query: Fields | None = None
    ) -> bytes:
        resource, _, part = kind.partition("/")
        group = GROUPS.get(resource)
        if group and not self.has(group):
            raise NotFound(f"{_OPERATORS.get(group, group)} is not installed on this cluster.")
        steps = ["apis", group, self._versions[group]] if group else ["api", "v1"]
        steps += [] if resource in _OF_NO_NAMESPACE else ["namespaces", self.namespace]
        path = "".join(f"/{quote(step, safe='')}" for step in (*steps, resource, name, part) if step)
        about = "the RayJob" if (verb, kind) == ("create", "rayjobs") else f"to {verb} {kind} {name}".strip()
        return self._send(_METHODS[verb], f"{path}?{urlencode(query or {})}", body, about, right_to(verb, kind))

    def _send(self, method: str, path: str, body: Row | None, about: str, right: str = "") -> bytes:
        """Send a request, again after a renewed login if need be, and return the body or raise a plain error."""
        reply = self._exchange(method, path, body)
        if reply.status in (401, 403) and self.login.renew():
            del self._pool
            reply = self._exchange(method, path, body)
        if reply.status < 300:
            return reply.data
        cause = f"HTTP {reply.status}"
        reason = None
        with suppress(ValueError, TypeError, KeyError):
            cause, reason = (json.loads(reply.data)[key] for key in ("message", "reason"))
        refusal = f"Kubernetes refused {about} in {self.namespace}: {cause.rstrip('.')}."
        if reply.status == 401 or "system:anonymous" in cause:
            raise LoginRejected(f"Authentication failed at {self.login.settings.host}. Run 'oc login'.")
        if reply.status == 403 and (user := re.search(r'User "([^"]+)" cannot', cause)):
            raise Forbidden(f"{user[1]} lacks the right to {right} in {self.namespace}. {self.how_to_get_rights()}")
        if reply.status >= 500 or reply.status == 429:
            raise Unreachable(refusal)
        raise (NotFound if reply.status == 404 else AlreadyExists if reason == "AlreadyExists" else Refused)(refusal)

    def how_to_get_rights(self) -> str:
        if self.login.is_in_cluster:
            return "That is this pod's own account: run 'oc login' to act as yourself."
        return "Ask the project's administrator for the role edit, and for KubeRay's and Kueue's roles for users."

    def _exchange(self, method: str, path: str, body: Row | None) -> urllib3.BaseHTTPResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind} | self.login.headers()
        host = self.login.settings.host
        data = None if body is None else json.dumps(body).encode()
        try:
            return self._pool.request(
                method, host + path, body=data, headers=headers, timeout=_TIMEOUT, retries=_RETRIES, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Give its CA's file to 'oc login --certificate-authority'."
                raise Refused(f"The TLS certificate of {host} is not trusted. {advice}") from None
            raise Unreachable(f"Cannot reach Kubernetes at {host}: {describe(error)}") from None
