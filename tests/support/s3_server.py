"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import threading

import psutil
import s3fs
import trustme

from tests.support.helpers import FRUGAL_GO, SERVERS, free_port, is_listening, kill_tree, wait_for

ADMIN = {"AWS_ACCESS_KEY_ID": "admin", "AWS_SECRET_ACCESS_KEY": "admin-secret-value"}
ONE_PREFIX = {"AWS_ACCESS_KEY_ID": "team", "AWS_SECRET_ACCESS_KEY": "team-secret-value"}


def _identity(name, keys, actions):
    credentials = [{"accessKey": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}]
    return {"name": name, "credentials": credentials, "actions": actions}


class S3Server:
    """Has one bucket, "data". ONE_PREFIX may use data/team/ alone. `secure_host` has TLS, from the CA `ca`."""

    def __init__(self, folder):
        identities = [
            _identity("admin", ADMIN, ["Admin", "Read", "Write", "List"]),
            _identity("team", ONE_PREFIX, [f"{action}:data/team/*" for action in ("Read", "Write", "List")]),
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.port = free_port()
        ports = [
            f"-{name}.port{kind}={free_port()}" for name in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        words = [SERVERS / "weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}", *ports]
        words += ["-s3", f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", f"-s3.config={folder}/s3.json"]
        words += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=50"]
        authority, secure_port = trustme.CA(), free_port()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key := folder / "key.pem")
        words += [f"-s3.port.https={secure_port}", f"-s3.key.file={key}", f"-s3.cert.file={key}"]
        self.secure_host, self.ca = f"127.0.0.1:{secure_port}", authority.cert_pem.bytes().decode()
        with (folder / "log").open("w") as log:
            self._process = psutil.Popen(
                list(map(str, words)), stdout=log, stderr=subprocess.STDOUT, cwd=folder, env=os.environ | FRUGAL_GO
            )
        wait_for(lambda: (is_listening(self.port) and is_listening(secure_port)) or self._process.poll() is not None)
        assert self._process.poll() is None, (folder / "log").read_text()[:2000]
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = ADMIN | {"AWS_ENDPOINT_URL": self.url}
        key, secret = ADMIN.values()
        self.fs = s3fs.S3FileSystem(endpoint_url=self.url, key=key, secret=secret, use_listings_cache=False)
        self.fs.mkdir("data")

    def close(self):
        kill_tree(self._process)


class Relay:
    """Passes connections on to a port until it is cut, which is an outage to its clients."""

    def __init__(self, target):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._target, self.is_cut = target, False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self.is_cut:
                client.close()
                continue
            server = socket.create_connection(("127.0.0.1", self._target))
            for pair in ((client, server), (server, client)):
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_cut:
                sink.sendall(data)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
