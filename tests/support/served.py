"""`raybatch serve` as a process of its own, with the official client for it."""

import os
import subprocess

import httpx2
import openai
import psutil

from tests.support.helpers import command, free_port, is_listening, kill_tree, wait_for

KEY = "a-key-for-tests"


class Served:
    def __init__(self, folder, *flags, **environment):
        self._environment = os.environ | environment | {"RAYBATCH_API_KEY": KEY}
        self.data_dir, self._log, self._port, self._flags = folder / "data", folder / "log", free_port(), flags
        self.url = f"http://127.0.0.1:{self._port}"
        # With this, the client checks every reply against its own types.
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
        )
        self.http = httpx2.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=300)
        self.start()

    def start(self, *other_flags):
        words = command("serve", "--port", self._port, "--data-dir", self.data_dir, *other_flags or self._flags)
        with self._log.open("a") as log:
            self.process = psutil.Popen(words, env=self._environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            wait_for(lambda: is_listening(self._port) or self.process.poll() is not None, 600)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.close()
            raise

    @property
    def log(self):
        return self._log.read_text()

    def close(self):
        kill_tree(self.process)
