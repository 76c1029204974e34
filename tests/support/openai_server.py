"""A stand-in for an OpenAI-compatible server, for injecting faults. It echoes the last message.

Its embedding of a text is the text's length, then 1.
"""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import LoopbackServer


def text_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body.get("prompt", body.get("input"))


class EchoServer(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.headers, self.paths = [], [], []
        self.usage, self.reply_headers = {"prompt_tokens": 3, "completion_tokens": 2}, {}
        self.fault = lambda body: None  # may sleep, or return (status, headers, message)
        self.answer = lambda body: f"echo: {text_of(body)}"
        self.model = lambda body: None  # the name in a reply
        self.rerank = None  # gives a whole reply
        self.open_requests = self.max_open_requests = 0
        self.lock = threading.Lock()

    @property
    def texts(self):
        return [text_of(body) for body in self.bodies]

    def delay(self, seconds):
        self.fault = lambda body: time.sleep(seconds)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.headers.append(dict(self.headers))
            server.paths.append(self.path)
            server.open_requests += 1
            server.max_open_requests = max(server.max_open_requests, server.open_requests)
        fault = server.fault(body)
        with server.lock:
            server.open_requests -= 1
        if fault:
            status, headers, message = fault
            return self._reply(status, headers, {"error": {"message": message}})
        if "documents" in body and self.path.endswith("/rerank"):
            return self._reply(200, {}, server.rerank(body))
        if "input" in body:
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            data = [{"index": index, "embedding": [len(text), 1]} for index, text in enumerate(texts)]
            return self._reply(200, {}, {"data": data, "usage": {"prompt_tokens": 3}})
        answer = text = server.answer(body)  # a text, or the fields of a choice
        if isinstance(text, str):
            answer = {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        named = {"model": name} if (name := server.model(body)) else {}
        choices = [{"index": index, "finish_reason": "stop"} | answer for index in range(body.get("n", 1))]
        self._reply(200, server.reply_headers, {"choices": choices, "usage": server.usage} | named)

    def _reply(self, status, headers, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json", "Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass
