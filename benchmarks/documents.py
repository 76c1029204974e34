"""Documents in and a workbook out: the speed of reading PDFs, peak memory, and how often vLLM computes a document."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import raybatch
from benchmarks.scale import measure, write_input
from tests.support.documents import pdf, sentences
from tests.support.environment import stay_local
from tests.support.helpers import CHAT_MODEL, write_jsonl
from tests.support.stand_in import stand_in_command

LEAST_SPEED = 0.8
MOST_MEGABYTES = 1500
MOST_TIMES_COMPUTED = 1.2
LINES_ON_A_PAGE = 50
BARE = """
import multiprocessing, pathlib, sys
import pypdfium2

def text_of(path):
    return "\\n\\n".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(path))

with multiprocessing.Pool() as pool:
    assert all(pool.imap(text_of, sorted(pathlib.Path(sys.argv[1]).iterdir()), 32))
"""


def pdf_of(pages: int, seed: int) -> bytes:
    return pdf(*(sentences(LINES_ON_A_PAGE, f"{seed} {page}") for page in range(pages)))


def seconds_of(command: list) -> float:
    begun = time.monotonic()
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return time.monotonic() - begun


def reading(folder: Path, files: int, pages: int, samples: Path | None, runs: int) -> dict:
    """Compare the library alone with the time that a job on PDFs takes beyond the same job on their texts."""
    (source := folder / "pdfs").mkdir()
    copied = itertools.cycle([path.read_bytes() for path in sorted(samples.glob("*.pdf"))]) if samples else None
    for number in range(files):
        (source / f"{number}.pdf").write_bytes(next(copied) + b"%% %d\n" % number if copied else pdf_of(pages, number))
    texts = folder / "texts.parquet"
    seconds = {"library": [], "job on PDFs": [], "job on texts": []}
    for _ in range(runs):
        seconds["library"].append(seconds_of([sys.executable, "-c", BARE, source]))
        for name, rows in {"job on PDFs": source, "job on texts": texts}.items():
            shutil.rmtree(output := folder / "out", ignore_errors=True)
            seconds[name].append(seconds_of(stand_in_command(rows, "-o", output, "--prompt={{ name }}")))
            done = raybatch.status(output)
            assert (done.rows_done, done.rows_failed) == (files, 0)
            if not texts.exists():
                raybatch.results(output).select(["name", "folder", "text"]).to_pandas().to_parquet(texts)
    found = {name: round(statistics.median(each), 1) for name, each in seconds.items()}
    speed = found["library"] / (found["job on PDFs"] - found["job on texts"])
    whole = found["library"] / found["job on PDFs"]
    return found | {
        "speed of reading": round(speed, 2),
        "of the whole job": round(whole, 2),
        "passes": speed >= LEAST_SPEED,
    }


def memory(folder: Path) -> dict:
    """Return the peak memory of the largest process, for a book and for a large workbook."""
    (book := folder / "book.pdf").write_bytes(pdf_of(2000, 0))
    notes = {"name": "notes", "chunk": "text", "chunk_tokens": 200}
    summary = {"name": "summary", "gather": "notes", "prompt": "{{ notes | length }} notes"}
    jobs = {
        "2,000 pages, a row for each chunk": [book, "-o", folder / "chunks", f"--steps={json.dumps([notes])}"],
        "2,000 pages, gathered": [book, "-o", folder / "book.xlsx", f"--steps={json.dumps([notes, summary])}"],
        "a million rows to a workbook": [write_input(folder / "in", 1_000_000), "-o", folder / "rows.xlsx"],
    }
    found = {}
    for name, arguments in jobs.items():
        found[name] = measure(stand_in_command(*arguments))
        done = raybatch.status(arguments[2])
        assert done.state == "finished" and not done.rows_failed
        found[name]["rows"] = done.rows_done
    peaks = (each[process] for each in found.values() for process in ("driver", "worker", "other"))
    return found | {"passes": max(peaks) <= MOST_MEGABYTES}


def context_for_chunks(folder: Path, model: str, documents: int, kv_cache_bytes: int) -> dict:
    """Count on vLLM how often a document is computed as the prefix of its chunks' prompts."""
    from transformers import AutoTokenizer

    texts = [f"Manual {number}\n\n" + " ".join(sentences(150, number)) for number in range(documents)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = ([{"role": "user", "content": f"{text}\0"}] for text in texts)
    prefixes = [
        len(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False).partition("\0")[0])) for chat in chats
    ]
    done = raybatch.run(
        write_jsonl(folder / "manuals.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)]),
        folder / "contexts",
        model=model,
        engine="vllm",
        engine_kwargs={"max_model_len": 4096, "kv_cache_memory_bytes": kv_cache_bytes},
        chunk="text",
        chunk_tokens=200,
        prompt="{{ text }}\n\nHere is a passage of that manual:\n{{ item }}\n\nSay in one sentence what it is about.",
        max_tokens=16,
        temperature=0,
    )
    assert not done.rows_failed
    in_prompts = sum(prefixes[number] for number in raybatch.results(folder / "contexts")["id"].to_pylist())
    times = (in_prompts - done.cached_tokens) / sum(prefixes)
    found = {"tokens of the documents": sum(prefixes), "chunks": done.rows_done, "times computed": round(times, 2)}
    return found | {
        "without a prefix cache": round(in_prompts / sum(prefixes), 1),
        "passes": times <= MOST_TIMES_COMPUTED,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["reading", "memory", "context"], help="The last needs vLLM.")
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--pages", type=int, default=5, help="Of each file.")
    parser.add_argument("--samples", type=Path, help="A folder of PDFs to copy, in the place of made ones.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--documents", type=int, default=24)
    parser.add_argument("--kv-cache-bytes", type=int, default=512 << 20)
    given = parser.parse_args()
    stay_local()
    with tempfile.TemporaryDirectory() as name:
        if given.case == "reading":
            found = reading(Path(name), given.files, given.pages, given.samples, given.runs)
        elif given.case == "memory":
            found = memory(Path(name))
        else:
            found = context_for_chunks(Path(name), given.model, given.documents, given.kv_cache_bytes)
    print(json.dumps(found | {"cores": os.cpu_count()}, indent=2))
    return int(not found["passes"])


if __name__ == "__main__":
    sys.exit(main())
