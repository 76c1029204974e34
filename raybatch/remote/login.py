"""The user's Kubernetes login, which 'oc login' may renew while a client waits."""

import os
from contextlib import suppress
from pathlib import Path

from kubernetes import client, config

from raybatch.errors import Refused, describe


class Login:
    """The user's Kubernetes login, which 'oc login' may renew while a client waits."""

    def __init__(self, settings: client.Configuration, context: str | None) -> None:
        """Keep a client's settings. Without a `context`, they are those of the pod's own service account."""
        self.settings = settings
        self._context = context

    @classmethod
    def found(cls) -> "Login":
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
    def that_gave(cls, token: str) -> "Login | None":
        """Return the kubeconfig's login if this token came from it, as from 'oc whoami -t'.

        No other token is renewed, since another server must never get the kubeconfig's token unasked.
        """
        with suppress(Exception):
            if token and token in _kubeconfig_text():  # loading may run a program, or open a browser
                login = cls._of_the_kubeconfig()
                return login if list(login.headers().values()) == [f"Bearer {token}"] else None
        return None

    @classmethod
    def _of_the_kubeconfig(cls, context: str | None = None) -> "Login":
        context = context or config.list_kube_config_contexts(_kubeconfig())[1]["name"]
        config.load_kube_config(_kubeconfig(), context, settings := client.Configuration())
        return cls(settings, context)

    @property
    def is_the_pods_own(self) -> bool:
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
                is_here = self.is_the_pods_own or new.settings.host == self.settings.host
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
