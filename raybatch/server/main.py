"""Starts the server: binds its ports, deploys the model, and answers requests until it is stopped."""

import hashlib
import json
import logging
import os
import secrets
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress

import ray
import uvicorn
from fastapi import FastAPI

from raybatch.engines.choose import choose
from raybatch.engines.contract import Settings
from raybatch.errors import Refused, describe
from raybatch.job.fields import Job, validated
from raybatch.job.fingerprint import VERSION_KEY
from raybatch.models.parsers import OFF
from raybatch.models.scoring import IMAGE_CLASSIFIER
from raybatch.pipeline.recipe import Recipe, make_recipe
from raybatch.records import Row, without_nulls
from raybatch.runtime import cluster, console
from raybatch.runtime.credentials import is_loopback
from raybatch.server import app
from raybatch.server.deployment import deployed
from raybatch.server.model import Model
from raybatch.server.options import KEY_VARIABLE, READY, ServeOptions
from raybatch.server.scheduler import Scheduler
from raybatch.server.store import Store

log = logging.getLogger(__name__)


def serve(**fields: object) -> None:
    """Serve until SIGTERM or Ctrl-C. `fields` are the flags of `raybatch serve`."""
    options = validated(ServeOptions, without_nulls(fields))
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not (key or is_loopback(options.host)):
        raise Refused(f"Serving at {options.host} needs a key. Set {KEY_VARIABLE}, or leave out --host.")
    if key and max(key) > "\xff":
        raise Refused(f"{KEY_VARIABLE} has a character outside Latin-1, which no client can send in a header.")
    recipe = make_recipe(Job.without_files(options))
    with console.messages(options.verbose), suppress(KeyboardInterrupt), ExitStack() as stack:
        store = stack.enter_context(closing(Store(options.data_dir)))
        public_socket = stack.enter_context(_bound_socket(options.host, options.port))
        batch_socket = stack.enter_context(_bound_socket("127.0.0.1", 0))  # for the server's own batches
        settings = recipe.settings(is_serving=True)
        stack.enter_context(cluster.connected(options.verbose))
        engine = choose(settings)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has put in its own
        name = f"raybatch-{hashlib.sha256(os.fsencode(store.folder)).hexdigest()[:10]}"
        log.info("Loading %s.", options.model)
        handle = stack.enter_context(deployed(engine, name, options.verbose))
        slots = handle.places.remote().result() or options.batch_size  # vLLM chooses them for its GPU

        batch_key = secrets.token_urlsafe(32)
        classifies_images = settings.model.is_a(IMAGE_CLASSIFIER)
        model = Model(handle, options, slots * options.concurrency, classifies_images)
        scheduler = Scheduler(
            store, options, _model_version(recipe, settings), *_batch_job(options, model, batch_socket, batch_key)
        )
        _answer_requests(
            app.build(options, store, model, scheduler, (key, batch_key)), options, public_socket, batch_socket
        )


def _model_version(recipe: Recipe, settings: Settings) -> str:
    """Return a hash of everything that changes an answer. Stored batches hold it, so its formula must stay."""
    fingerprint = {name: value for name, value in recipe.fingerprint().items() if value} | {VERSION_KEY: 2}
    for adapter in settings.adapters.values():
        fingerprint["adapter"] = adapter.commit or adapter.digest
    text = json.dumps([settings.model.commit, settings.model.digest, fingerprint], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _batch_job(
    options: ServeOptions, model: Model, batch_socket: socket.socket, key: str
) -> tuple[Row, dict[str, str]]:
    """Return the fields and the environment of a job that sends its requests to this server."""
    job = {name: getattr(options, name) for name in ("model", "served_model_name", "task")} | {
        "endpoint": f"http://127.0.0.1:{batch_socket.getsockname()[1]}/v1",
        "batch_size": model.most_for_batches,
        "engine_kwargs": {"timeout": 86_400},  # live requests may hold batch work back for any time
        "max_error_rate": 1,
    }
    if options.reasoning_parser == OFF:  # or the job would look for reasoning in the answers itself
        job["reasoning_parser"] = OFF
    return job, {"OPENAI_API_KEY": key, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def _answer_requests(
    application: FastAPI, options: ServeOptions, public_socket: socket.socket, batch_socket: socket.socket
) -> None:
    config = uvicorn.Config(
        application,
        log_level="info" if options.verbose else "critical",
        timeout_graceful_shutdown=3,
        timeout_keep_alive=75,  # longer than clients keep a connection, so that none is reused as it closes
        ws="none",
    )
    for each in (public_socket, batch_socket):
        each.listen(config.backlog)
    host = f"[{options.host}]" if ":" in options.host else options.host
    log.info(
        "%s %s at http://%s:%d", READY, options.served_model_name or options.model, host, public_socket.getsockname()[1]
    )
    uvicorn.Server(config).run([public_socket, batch_socket])


def _bound_socket(host: str, port: int) -> socket.socket:
    """Return a socket that is bound, and does not listen yet.

    It is bound before the model loads, so that a port in use is refused early.
    """
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind((host, port))
    except OSError as error:
        made.close()
        raise Refused(f"Cannot listen at {host}:{port}: {describe(error)}") from None
    return made
