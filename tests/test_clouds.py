"""What public clouds' stores do and the tests' S3 server does not. Each has a stand-in on loopback."""

import json
import re
from http.server import BaseHTTPRequestHandler

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import raybatch
from raybatch import storage
from raybatch.engines.vllm import startup
from raybatch.models import ResolvedModel
from tests.support import formats
from tests.support.loopback import LoopbackServer
from tests.support.s3_proxy import error
from tests.support.s3_server import ADMIN, ONE_PREFIX
from tests.test_delta import ROWS, rows_of
from tests.test_outages import clock  # noqa: F401

pytestmark = pytest.mark.slow
REGION = "eu-west-1"


def in_another_region(call):
    """Answer as Amazon does to a request that is signed for the wrong region."""
    is_right = f"/{REGION}/s3/" in call.headers["Authorization"]
    status, headers, body = call.forward() if is_right else error(301, "PermanentRedirect")
    return (
        status,
        [*(each for each in headers if "bucket-region" not in each[0].lower()), ("x-amz-bucket-region", REGION)],
        body,
    )


@pytest.mark.parametrize("keys", [ADMIN, ONE_PREFIX], ids=["all rights", "one prefix"])
def test_a_delta_table_and_a_streamed_model_in_another_region_open(s3_server, faulty, tmp_path, monkeypatch, keys):
    formats.delta(tmp_path, ROWS)
    table = f"s3://data/team/{tmp_path.name}"
    s3_server.fs.put(str(tmp_path / "delta"), table, recursive=True)
    for name, value in (keys | {"AWS_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    faulty.fault = in_another_region
    assert rows_of(table) == ROWS
    assert startup.streamer_environment(ResolvedModel(table))["AWS_REGION"] == REGION


class _Role(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.failures -= 1
        keys = {"AccessKeyId": ADMIN["AWS_ACCESS_KEY_ID"], "SecretAccessKey": ADMIN["AWS_SECRET_ACCESS_KEY"]}
        credentials = json.dumps(keys | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})
        self.send_response(503 if self.server.failures >= 0 else 200)
        self.end_headers()
        self.wfile.write((credentials if self.path.endswith("/role") else "role").encode())

    def do_PUT(self):
        self.send_error(404)  # so the client goes on without a session token

    def log_message(self, *arguments):
        pass


@pytest.fixture
def role(faulty, monkeypatch):
    """A machine whose only credentials are those of its role, from a service that fails so many requests."""
    service = LoopbackServer(_Role)
    for name in (*ADMIN, "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{service.server_port}")
    yield service
    service.close()


def test_a_roles_credentials_are_asked_for_again(s3, s3_server, role, tmp_path, clock):  # noqa: F811
    formats.delta(tmp_path, ROWS)
    s3_server.fs.put(str(tmp_path / "delta"), f"{s3}/table", recursive=True)
    role.failures = 3
    with storage.startup_retries():
        assert rows_of(f"{s3}/table") == ROWS
    assert role.failures < 0


def test_a_machine_with_no_credentials_is_told_so_within_seconds(s3, role, tmp_path, clock):  # noqa: F811
    role.failures = 1000
    with pytest.raises(raybatch.Refused, match=re.escape("no credentials were found")):
        raybatch.run(f"{s3}/in.jsonl", tmp_path / "out", model="echo", endpoint="http://127.0.0.1:9/v1")
    assert clock.now < 20


def test_a_command_that_only_looks_does_not_wait_for_credentials(s3, role, clock):  # noqa: F811
    role.failures, before = 1000, clock.now
    with pytest.raises(raybatch.RaybatchError, match="credentials"):
        raybatch.status(f"{s3}/out")
    assert clock.now == before


@pytest.mark.parametrize("protocol", ["gs", "gcs", "az", "abfs"])
def test_a_store_that_would_keep_its_listings_shows_a_new_file(monkeypatch, protocol):
    class Caching(MemoryFileSystem):
        def ls(self, path, detail=True):
            self.dircache[path] = listed = self.dircache.get(path) or super().ls(path, detail)
            return listed

    Caching.protocol = protocol
    Caching._strip_protocol = staticmethod(lambda url: "/" + url.rpartition("://")[2].strip("/"))
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(fsspec.core, "get_filesystem_class", lambda name: Caching)
    monkeypatch.setattr(fsspec.core, "filesystem", lambda name, **options: Caching(**options))
    for count in (1, 2):
        MemoryFileSystem().pipe_file(f"/bucket/{count}.jsonl", b"{}")
        assert len(storage.list_files(*storage.locate(f"{protocol}://bucket"))) == count
