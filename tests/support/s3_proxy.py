"""An HTTP proxy before a real S3 server, which can fail any request before or after it has taken effect."""

import http.client
import socket
import struct
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.loopback import LoopbackServer

RESET = "reset"


def error(status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected {code}</Message></Error>".encode()
    return status, [("Content-Type", "application/xml"), ("Content-Length", len(body))], body


def cut_short(reply):
    status, headers, body = reply
    return status, [*headers, ("Connection", "close")], body[: len(body) // 2]


@dataclass
class Call:
    kind: str  # LIST, or the method
    key: str  # or the prefix of a listing
    query: dict
    headers: object
    forward: object  # sends it on, and returns the status, the headers and the body


class FaultyProxy(LoopbackServer):
    def __init__(self, target):
        super().__init__(_Handler)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda call: None  # may return a reply or RESET, with or without having called forward


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return

        def forward():
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target)
            try:
                # Host stays as it is, since the signature covers it.
                connection.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                reply = connection.getresponse()
                content, headers = reply.read(), [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
                length = [] if reply.getheader("Content-Length") else [("Content-Length", len(content))]
                return reply.status, headers + length, content
            finally:
                connection.close()

        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        kind, key = ("LIST", query.get("prefix", "")) if "list-type" in query else (self.command, unquote(url.path))
        reply = self.server.fault(Call(kind, key, query, self.headers, forward)) or forward()
        if reply == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        status, headers, content = reply
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass
