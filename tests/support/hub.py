"""A stand-in for the hub's routes of one dataset, org/data, whose commits are folders."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from tests.support.loopback import LoopbackServer


class Hub(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url, self.commits, self.failures = f"http://127.0.0.1:{self.server_port}", {}, 0

    def commit(self, folder):
        self.commits[commit := hashlib.sha1(str(len(self.commits)).encode()).hexdigest()] = folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        found = re.fullmatch(r"(?:/api)?/datasets/org/data(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", url.path)
        if not found:
            return self._reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        route, revision, name = found[1], found[2], unquote(found[3] or "")
        commit = revision if revision in hub.commits else list(hub.commits)[-1]
        root = hub.commits[commit]
        if route == "resolve" and hub.failures:
            hub.failures -= 1
            self._reply(503, {})
        elif route == "resolve":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self._reply(206, (root / name).read_bytes()[first : last + 1])
        elif route != "tree":
            self._reply(200, {"id": "org/data", "sha": commit})
        elif (root / name).is_dir():
            paths = (root / name).glob("**/*" if "recursive=true" in url.query.lower() else "*")
            self._reply(200, [_entry(root, path) for path in paths])
        else:
            self._reply(404, {}, {"X-Error-Code": "EntryNotFound"})

    def do_POST(self):
        root = self.server.commits[self.path.rpartition("/")[2]]
        asked = re.findall(r"paths=([^&]*)", self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._reply(200, [_entry(root, root / name) for name in map(unquote, asked) if (root / name).exists()])

    def _reply(self, status, content, headers=()):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _entry(root, path):
    data = path.read_bytes() if path.is_file() else b""
    about = {"path": path.relative_to(root).as_posix(), "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return about | {"type": "file" if path.is_file() else "directory"}
