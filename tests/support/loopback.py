import threading
from http.server import ThreadingHTTPServer


class LoopbackServer(ThreadingHTTPServer):
    """Serves from a thread of its own, on a free port."""

    daemon_threads = True
    request_queue_size = 512

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients get killed on purpose

    def close(self):
        self.shutdown()
        self.server_close()
