"""`raybatch serve` under 1 and 32 clients, and one client while a long batch runs."""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.workloads import event
from tests.support.helpers import CHAT_MODEL, batch_line, wait_for
from tests.support.served import Served

ANSWER = {"max_tokens": 32, "min_tokens": 32, "temperature": 0}


def load(served: Served, clients: int, requests: int, price: float) -> dict:
    """Any error ends the benchmark."""

    def ask(number: int) -> tuple[float, int]:
        begun, text = time.monotonic(), f"Explain why {event(random.Random(f'{clients} {requests} {number}'))}."
        reply = served.http.post("/v1/chat/completions", json=batch_line(number, text, **ANSWER)["body"])
        return time.monotonic() - begun, reply.raise_for_status().json()["usage"]["completion_tokens"]

    begun = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        latencies, tokens = zip(*pool.map(ask, range(requests)), strict=True)
    seconds = time.monotonic() - begun
    return {
        "completion tokens a second": round(sum(tokens) / seconds, 1),
        **{f"p{share} seconds": round(np.percentile(latencies, share), 1) for share in (50, 99)},
        "cost for 1,000 requests": round(1000 * price * seconds / 3600 / requests, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--hour-price", type=float, default=1.0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, closing(Served(Path(name), "--model", arguments.model)) as served:
        load(served, 1, 1, 0)
        found = {
            f"{count} clients": load(served, count, total, arguments.hour_price) for count, total in ((1, 8), (32, 96))
        }
        lines = "\n".join(json.dumps(batch_line(n, f"Write about the number {n}.", **ANSWER)) for n in range(50_000))
        upload = served.client.files.create(file=("in.jsonl", lines.encode()), purpose="batch")
        batch = served.client.batches.create(
            input_file_id=upload.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        wait_for(lambda: served.client.batches.retrieve(batch.id).request_counts.completed)
        found["1 client beside a batch"] = load(served, 1, 3, arguments.hour_price)
        assert served.client.batches.retrieve(batch.id).status == "in_progress"
    one, many = (found[f"{count} clients"]["completion tokens a second"] for count in (1, 32))
    print(json.dumps(found | {"32 clients / 1 client": round(many / one, 1)}, indent=2))


if __name__ == "__main__":
    main()
