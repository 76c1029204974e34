"""A real Ray head whose Python has no raybatch, behind a TLS proxy that demands a token."""

import http.client
import os
import shutil
import ssl
import subprocess
import sysconfig
import tempfile
import threading
import venv
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import requests
import trustme

from raybatch.runtime import cluster
from tests.support.helpers import HANG_SECONDS, free_port, is_listening, kill_tree, wait_for

TOKEN = "sha256~a-token-for-tests"
_STARTUP = Path(__file__).parent / "startup/sitecustomize.py"
_DASHBOARD_DEADLINES = ("RAY_DASHBOARD_STARTUP_TIMEOUT_S", "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT")
# Ray's Client server waits only 30 s for its node, and its failure ends the head. No flag leaves it out.
_WITHOUT_CLIENT_SERVER = """
import os, sys
if sys.orig_argv[1:3] == ["-m", "ray.util.client.server"]:
    os._exit(0)
"""


class Head:
    def __init__(self, variables=None, flags=(), without=()):
        """`without` names variables that it does not inherit, by their starts."""
        self._flags = flags
        self._folder = Path(tempfile.mkdtemp(prefix="head"))  # short, for the sake of Ray's sockets
        venv.create(self._folder / "env", with_pip=True, symlinks=True)
        # This names the packages of the tests, but does not follow their own .pth files, one of which is raybatch.
        [packages] = self._folder.glob("env/lib/*/site-packages")
        (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
        (packages / "sitecustomize.py").write_text(_STARTUP.read_text() + _WITHOUT_CLIENT_SERVER)
        self.python, self.port = self._folder / "env/bin/python", free_port()
        dropped = ("PYTHONPATH", "RAY_ADDRESS", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith((*dropped, *without))
        }
        self.environment |= variables or {}
        self.environment |= {"PATH": f"{self.python.parent}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}
        self.environment |= dict.fromkeys(_DASHBOARD_DEADLINES, str(HANG_SECONDS))
        self.environment["RAY_AUTH_MODE"] = "disabled"  # on by default from Ray 2.61. Here the proxy asks for a token
        self.start()

    def start(self):
        cluster.starting(self._start_once)

    def _start_once(self):
        words = [self.python, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--disable-usage-stats"]
        words += [f"--temp-dir={self._folder}/ray", "--num-cpus=2", "--node-ip-address=127.0.0.1"]
        words += [f"--{name}={free_port()}" for name in ("port", "dashboard-agent-listen-port")]
        words += [f"--dashboard-port={self.port}", *self._flags]
        words += ["--min-worker-port=0", "--max-worker-port=0"]  # any, since another head may be running
        with (self._folder / "log").open("w") as log:
            options = {"env": self.environment, "cwd": self._folder, "stdout": log, "stderr": subprocess.STDOUT}
            self._process = psutil.Popen(list(map(str, words)), **options)
        wait_for(lambda: "Ray runtime started" in (self._folder / "log").read_text() or self._process.poll())
        assert self._process.poll() is None and is_listening(self.port), (self._folder / "log").read_text()
        wait_for(lambda: requests.get(f"http://127.0.0.1:{self.port}/api/jobs/").ok)

    def drivers(self):
        """The processes that run a submitted job or script."""
        found = []
        for child in self._process.children(recursive=True):
            try:
                if child.cmdline()[1:3] == ["-m", "raybatch.remote.launch"]:
                    found.append(child)
            except psutil.Error:
                continue
        return found

    def kill(self):
        kill_tree(self._process)

    def close(self):
        has_failed, log = self._process.poll() == 1, (self._folder / "log").read_text()
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        assert not has_failed, log


class Proxy(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, target, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.ca_cert = str(folder / "ca.pem")
        authority.cert_pem.write_to_path(self.ca_cert)
        self.target, self.url, self.seen = target, f"https://127.0.0.1:{self.server_port}", []
        # May return (status, content type, body) in place of what forward() returns.
        self.fault = lambda method, path, forward: None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))

        def forward():
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
            try:
                connection.request(self.command, self.path, body, {"Content-Type": "application/json"})
                reply = connection.getresponse()
                return reply.status, reply.getheader("Content-Type", "text/plain"), reply.read()
            except OSError:
                return 503, "text/html", b"<h1>Application is not available</h1>"

        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, kind, content = 403, "text/html", b"<h1>Log in with OpenShift</h1>"
        else:
            status, kind, content = self.server.fault(self.command, self.path, forward) or forward()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass
