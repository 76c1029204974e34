import functools
import gc
import http.server
import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.support.environment import stay_local

stay_local()
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # at Ray's own 15, a busy machine starves the workers
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")])
)
gc.disable()  # until the test modules have been imported

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
HAS_VLLM = importlib.util.find_spec("vllm") is not None


def pytest_ignore_collect(collection_path, config):
    """The environment with vLLM lacks what the other tests import, and a module that -m leaves out may import torch."""
    if collection_path.match("test_*.py"):
        text = collection_path.read_text()
        marks = re.findall(r"mark\.(\w+)", "".join(re.findall("^pytestmark = .*", text, re.MULTILINE)))
        is_left_out = any(f"not {mark}" in config.option.markexpr.split(" and ") for mark in marks)
        return is_left_out or (HAS_VLLM and "mark.vllm" not in text) or None


def pytest_itemcollected(item):
    if "local_ray" in item.fixturenames:
        item.add_marker("ray")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(trylast=True)  # after -m has left tests out
def pytest_collection_modifyitems(config, items):
    """Each environment runs its own tests, so that none is skipped unseen."""
    others = [item for item in items if bool(item.get_closest_marker("vllm")) != HAS_VLLM]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]
    sharing = _sharing_ray(items)
    items.sort(key=lambda item: item.module not in sharing)


def _sharing_ray(items):
    return {item.module for item in items if "local_ray" in item.fixturenames}


@pytest.fixture(scope="module")
def local_ray():
    """One Ray with two CPUs. It serves all the modules that use it, which run first."""
    import ray

    from raybatch import private_apis
    from raybatch.runtime import cluster
    from tests.support import warm_pool

    if not ray.is_initialized():
        warm_pool.idle_actors.clear()
        reports_off = {name: value for name, value in private_apis.QUIET_SETTINGS.items() if value == "0"}
        with private_apis.without_api_server(), mock.patch.dict(os.environ, reports_off):
            cluster.starting(ray.init, num_cpus=2, log_to_driver=False)
        for child in psutil.Process().children():
            if "log_monitor.py" in " ".join(child.cmdline()[:3]):
                child.kill()  # it would poll the logs of hundreds of dead workers, which nobody reads


@pytest.fixture(autouse=True)
def warm_replicas(request):
    """Runs on the shared Ray reuse their replicas' processes, unless a test is about those processes."""
    if "local_ray" in request.fixturenames and not (HAS_VLLM or request.node.get_closest_marker("new_replicas")):
        from tests.support.warm_pool import WarmPool, WarmSharedPool

        with (
            mock.patch("raybatch.runner.run.ReplicaPool", WarmPool),
            mock.patch("raybatch.steps.driver.SharedPool", WarmSharedPool),
            mock.patch("raybatch.notebook.SharedPool", WarmSharedPool),
        ):
            yield
    else:
        yield


@pytest.fixture(scope="module", autouse=True)
def no_ray_for_other_modules(request):
    if "ray" in sys.modules and request.module not in _sharing_ray(request.session.items):
        sys.modules["ray"].shutdown()


@pytest.fixture
def server():
    from tests.support.openai_server import EchoServer

    echo = EchoServer()
    yield echo
    echo.close()


@pytest.fixture(scope="module")
def echo_session(local_ray):
    """An echo server, and a session on it, whose runs start at once."""
    import raybatch
    from tests.support.openai_server import EchoServer

    echo = EchoServer()
    with raybatch.session(model="echo", endpoint=echo.url) as session:
        yield echo, session
    echo.close()


@pytest.fixture
def files(tmp_path):
    """The URL of a web server for tmp_path."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(Quiet, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=quiet) as launched:
        yield launched


@pytest.fixture
def run(local_ray, server, tmp_path):
    """raybatch.run on the echo server. Returns the output's rows."""
    import raybatch
    from tests.support.helpers import read_rows

    def run(source, output="out.jsonl", **fields):
        raybatch.run(source, tmp_path / output, **{"model": "echo", "endpoint": server.url} | fields)
        return read_rows(tmp_path / output)

    return run


@pytest.fixture(scope="session")
def llm_chat(tmp_path_factory):
    """What plain vLLM answers to the questions."""
    from tests.support import helpers, questions

    target, model = tmp_path_factory.mktemp("llm_chat") / "answers.json", helpers.CHAT_MODEL
    subprocess.run([sys.executable, questions.__file__, model, helpers.commit_of(model), target], check=True)
    answers = json.loads(target.read_text())
    assert {reason for _, reason, _, _ in answers} == {"stop", "length"}
    return answers


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3_server import S3Server

    started = S3Server(tmp_path_factory.mktemp("s3"))
    yield started
    started.close()


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    from tests.support.kubernetes_api import KubernetesApi

    started = KubernetesApi(tmp_path_factory.mktemp("kubernetes"))
    yield started
    started.close()


@pytest.fixture
def project(kubernetes, tmp_path_factory, monkeypatch):
    """A locked-down project, in which an ordinary user is logged in."""
    from tests.support.project import Project

    made = Project(kubernetes, tmp_path_factory.mktemp("project"))
    monkeypatch.setenv("KUBECONFIG", str(made.kubeconfig))
    monkeypatch.setattr("raybatch.remote.handle.POLL_SECONDS", 0.2)
    yield made
    made.close()


@pytest.fixture
def faulty(s3, s3_server, monkeypatch):
    """A proxy before the S3 server, which the environment points to."""
    from tests.support.s3_proxy import FaultyProxy

    proxy = FaultyProxy(s3_server.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    yield proxy
    proxy.close()


_prefixes = itertools.count()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A fresh prefix on the S3 server, which the environment points to."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://data/test-{next(_prefixes)}"
