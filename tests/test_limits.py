"""Input past each stated limit is refused, by a process that may not take more than 1 GiB and 30 seconds of CPU."""

import gzip
import json
import re
import subprocess
import sys
import zlib

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from raybatch.server.app import AccessMiddleware
from raybatch.server.options import ServeOptions
from tests.support.helpers import numbered, picture

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)
import raybatch
from raybatch.request import images

def cause(kind, given):
    try:
        return images.load(given) if kind == "image" else raybatch.plan(**given, model="m", endpoint="http://127.0.0.1:9/v1").commonest_error
    except Exception as error:
        return f"{type(error).__name__}: {error}"

print(json.dumps({name: cause(*case) for name, case in json.loads(sys.argv[1]).items()}))
"""


def test_input_past_each_limit_is_refused_under_a_cap_on_memory(tmp_path):
    def file(name, data=b"", size=None):
        with (tmp_path / name).open("wb") as made:
            made.write(data)
            made.truncate(size)
        return name

    def table(name, data=b"", size=None, **fields):
        return "job", {"input": file(name, data, size)} | fields

    good, deep = b'{"text": "a"}\n', b"[" * 200_000
    bomb = gzip.compress(b"1," * (8 << 20)) * 200  # 3 GiB
    header = picture("red")[:16] + (9000).to_bytes(4) * 2 + picture("red")[24:29]
    huge = header + zlib.crc32(header[12:]).to_bytes(4) + picture("red")[33:]
    numbered(tmp_path / "in.jsonl", 1)
    cases = {
        "Refused.*line 2.*64 MiB": table("line.jsonl", good, 4 << 30),
        "Refused.*line 1.*64 MiB": table("line.csv.gz", bomb),
        "Refused.*array past the limit of 64 MiB": table("array.json.gz", gzip.compress(b"[") + bomb),
        "Refused.*100 levels": table("deep.json", deep),
        "line 2.*100 levels": table("deep.jsonl", good + b'{"a": ' + deep),
        "Refused.*10,000 columns": table("wide.csv", b"text," + b",".join(b"c%d" % n for n in range(20_000)) + b"\na"),
        "Refused.*job file.*1 MiB": table("large.yaml", size=4 << 30),
        "Refused.*aliases": table("aliases.yaml", b"a: &a [1]\nb: [*a, *a]"),
        "Refused.*json_schema.*1 MiB": ("job", {"input": "in.jsonl", "json_schema": file("large.json", size=4 << 30)}),
        "Refused.*100,000 characters": (
            "job",
            {"input": "in.jsonl", "json_schema": file("s.json", b'{"title": "%s"}' % deep)},
        ),
        "n must be.*128": table("n.jsonl", b'{"text": "a", "sampling_params": {"n": 1000000000}}'),
        "2,048 texts": table(
            "b.jsonl", json.dumps({"custom_id": 1, "url": "/v1/embeddings", "body": {"input": ["a"] * 2049}}).encode()
        ),
        "RowError.*32 MiB": ("image", file("large.png", size=4 << 30)),
        "RowError.*50,000,000 pixels": ("image", file("huge.png", huge)),
    }
    printed = subprocess.check_output([sys.executable, "-c", CAPPED, json.dumps(cases)], cwd=tmp_path)
    for pattern, cause in json.loads(printed).items():
        assert re.search(pattern, cause), cause


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "other.example:8000"}, 403),
    ],
)
def test_a_server_without_a_key_is_closed_to_other_web_pages(headers, status):
    guard = AccessMiddleware(PlainTextResponse("ok"), ServeOptions(model="m", data_dir="d"), None, "batch key")
    assert TestClient(guard, "http://127.0.0.1:8000").post("/generate", headers=headers).status_code == status
