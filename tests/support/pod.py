"""A pod's containers as processes, which get its variables and volumes and nothing of the workbench's."""

import base64
import os
import re
import subprocess
import sys

from huggingface_hub.constants import HF_HOME

# Of the tests' own variables, these would give a pod what its manifest does not.
OF_THE_WORKBENCH = ("AWS_ACCESS", "AWS_SECRET", "AWS_ENDPOINT", "AWS_S3", "AWS_DEFAULT", "RAYBATCH_", "KUBECONFIG")
OF_THE_WORKBENCH += ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")


class Pod:
    """Its files are below `root`, and each path in a variable or a command is moved there."""

    def __init__(self, project, pod, root):
        self._admin, self.spec, self._root = project.admin, pod["spec"], root
        self.main = self.spec["containers"][0]
        (root / "tmp").mkdir(parents=True)

    def here(self, text):
        return re.sub(r"(?<![\w/.])/(etc|home|tmp)/", rf"{self._root}/\1/", text)

    def _data(self, kind, name, is_optional=False):
        found = self._admin.get(kind, name)
        assert found or is_optional, f"{kind} {name} is missing"
        values = (found or {}).get("data", {})
        return {key: base64.b64decode(each).decode() for key, each in values.items()} if kind == "Secret" else values

    def prepare(self, container):
        """Mounts its volumes, and returns its own variables."""
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume, files = volumes[mount["name"]], {}
            if source := volume.get("secret"):
                files = self._data("Secret", source["secretName"])
            elif (source := volume.get("configMap")) and "subPath" not in mount:
                files = self._data("ConfigMap", source["name"], source.get("optional"))
            for name, text in files.items():
                (folder := self._root / mount["mountPath"].lstrip("/")).mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self._data("Secret", source["secretRef"]["name"])
        own = {"XDG_CACHE_HOME": str(self._root / "cache"), "HF_HOME": HF_HOME}
        return own | variables | {each["name"]: self.here(each["value"]) for each in container.get("env", ())}

    def run(self, container, words=None, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OF_THE_WORKBENCH)}
        environment = (
            inherited | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"} | self.prepare(container) | variables
        )
        words = words or map(self.here, [*container["command"], *container.get("args", ())])
        ended = subprocess.run(
            list(words), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert not ended.returncode, ended.stdout
        return ended.stdout

    def run_init_containers(self):
        for container in self.spec["initContainers"]:
            self.run(container)
