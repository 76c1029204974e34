"""Four replicas against a loopback server that keeps a limit, in each way that providers count. Then a budget."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from tests.support import rate_limits
from tests.support.helpers import by_id, cli, numbered, read_rows
from tests.support.openai_server import EchoServer

REPLICAS, BATCH_SIZE = 4, 32
CASES = ("told", "headers", "Retry-After", "429 alone")


def job(server: EchoServer, folder: Path, rows: int, *flags: object) -> int:
    words = [numbered(folder / "in.jsonl", rows), "-o", folder / "out", "--model=echo", f"--endpoint={server.url}"]
    return cli("run", *words, f"--concurrency={REPLICAS}", f"--batch-size={BATCH_SIZE}", *flags).returncode


def whole(folder: Path, rows: int) -> bool:
    found = by_id(read_rows(folder / "out"))
    return len(found) == rows and not any(row["error"] for row in found.values())


def limited(kind: str, case: str, limit: int, rows: int, seconds: float) -> dict:
    server = EchoServer()
    log = rate_limits.limiting(server, rate_limits.kinds(limit)[kind], says_when=case == "Retry-After")
    server.answer = lambda body: time.sleep(seconds) or "ok"
    server.reply_headers = {"x-ratelimit-limit-requests": limit} if case == "headers" else {}
    with tempfile.TemporaryDirectory() as name:
        assert job(server, Path(name), rows, *[f"--requests-per-minute={limit}"] * (case == "told")) == 0
        assert whole(Path(name), rows)
    server.close()
    passed = sum(is_in for _, is_in in log)
    return {
        "share of the limit": round(60 * passed / (log[-1][0] - log[0][0]) / limit, 3),
        "share of 429s": round(1 - passed / len(log), 4),
    }


def budgeted(rows: int, seconds: float) -> dict:
    server, prices = EchoServer(), "--token-prices=200000,200000"  # at which an answer costs 1
    server.delay(seconds)
    with tempfile.TemporaryDirectory() as name:
        assert job(server, Path(name), rows, prices, f"--max-cost={rows // 2}") == 3
        overshoot = len(server.bodies) - rows // 2
        assert job(server, Path(name), rows, prices, f"--max-cost={2 * rows}") == 0 and whole(Path(name), rows)
    server.close()
    return {
        "requests past the budget": overshoot,
        "in flight": server.max_open_requests,
        "asked twice": len(server.bodies) - rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=600)
    parser.add_argument("--rows", type=int, default=1200)
    parser.add_argument("--seconds", type=float, default=0.3, help="for which the server works on an answer")
    parser.add_argument("--kinds", nargs="*", default=list(rate_limits.kinds(600)))
    parser.add_argument("--cases", nargs="*", default=[*CASES, "budget"])
    given = parser.parse_args()
    for case in given.cases:
        if case == "budget":
            print(json.dumps(budgeted(given.rows, given.seconds)), flush=True)
        for kind in given.kinds if case in CASES else ():
            found = limited(kind, case, given.limit, given.rows, given.seconds)
            print(json.dumps({"limit": kind, "case": case} | found), flush=True)


if __name__ == "__main__":
    main()
