"""A real S3 server. The Ray here started before the credentials were set, as a cluster's does."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import raybatch
from raybatch.runtime.credentials import Credentials
from tests.support.helpers import BASE_MODEL, by_id, copy_model
from tests.support.s3_server import ONE_PREFIX

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


@pytest.mark.model
def test_the_input_the_model_and_the_output_are_all_on_s3(s3, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fs = s3_server.fs
    with fs.open(f"{s3}/in/a.parquet", "wb") as file:
        pq.write_table(pa.table({"id": [0], "text": ["One, two, three,"]}), file)
    fs.pipe_file(f"{s3}/in/b.jsonl", b'{"id": 1, "text": "Monday, Tuesday, Wednesday,"}')
    model = copy_model(BASE_MODEL, fs, f"{s3}/model")
    raybatch.run(f"{s3}/in", f"{s3}/out", model=model, temperature=0, max_tokens=1)
    rows = by_id(pq.read_table(f"{s3}/out".removeprefix("s3://"), filesystem=fs).to_pylist())
    assert (rows[0]["response"], rows[1]["response"]) == (" four", " Thursday")
    assert fs.exists(f"{s3}/out/_SUCCESS")


def test_credentials_for_one_prefix_suffice_and_an_unwritable_output_is_refused(s3, s3_server, server, monkeypatch):
    s3_server.fs.pipe_file("data/team/in/rows.csv", b"id,text\n1,a\n2,b\n")
    for name, value in ONE_PREFIX.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_S3_ENDPOINT", s3_server.url)
    job = {"input": "s3://data/team/in/*.csv", "model": "echo", "endpoint": server.url}
    with pytest.raises(raybatch.Refused, match="Cannot use the output s3://data/other/out"):
        raybatch.run(output="s3://data/other/out", **job)
    assert not server.bodies

    raybatch.run(output="s3://data/team/out.jsonl", **job)
    lines = s3_server.fs.cat_file("data/team/out.jsonl").splitlines()
    assert [json.loads(line)["response"] for line in lines] == ["echo: a", "echo: b"]
    assert not any(b"secret-value" in data for data in s3_server.fs.cat(s3_server.fs.find("data/team")).values())
    assert raybatch.run(output="s3://data/team/out.jsonl", overwrite=True, **job).rows_done == 2


def test_a_reused_worker_keeps_nothing_of_an_earlier_jobs_store(monkeypatch):
    earlier = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_SESSION_TOKEN": "expired", "AWS_REGION": "earlier"}
    with monkeypatch.context() as patch:
        for name, value in earlier.items():
            patch.setenv(name, value)
        first = Credentials()

    @ray.remote(num_cpus=0, runtime_env={"env_vars": {"AWS_REGION": "the-pods-own"}})
    def seen_by(jobs):
        return [(job.apply(), [os.environ.get(name) for name in earlier])[1] for job in jobs]

    assert ray.get(seen_by.remote([first, Credentials()])) == [list(earlier.values()), [None, None, "the-pods-own"]]
