"""A processor inside your own Ray pipeline.

Here:          python jobs/own_pipeline.py
On a cluster:  raybatch submit jobs/own_pipeline.py -o s3://my-bucket/results/replies --wait
"""

import json
import os
from pathlib import Path

import fsspec
import ray

from raybatch import build_llm_processor, vLLMEngineProcessorConfig


def preprocess(row: dict) -> dict:
    question = f"Write a short, polite reply to this ticket: {row['text']}"
    return {"messages": [{"role": "user", "content": question}], "sampling_params": {"max_tokens": 30}}


def postprocess(row: dict) -> dict:
    return {"id": row["id"], "reply": row["generated_text"]}


def main() -> None:
    lines = Path(__file__).with_name("tickets.jsonl").read_text(encoding="utf-8").splitlines()
    tickets = ray.data.from_items([json.loads(line) for line in lines]).filter(lambda row: row["product"] != "billing")
    config = vLLMEngineProcessorConfig(model_source="HuggingFaceTB/SmolLM2-135M-Instruct", batch_size=32)
    replies = build_llm_processor(config, preprocess=preprocess, postprocess=postprocess)(tickets)
    with fsspec.open(f"{os.environ.get('RAYBATCH_OUTPUT', 'results')}/replies.jsonl", "w") as file:
        for row in replies.iter_rows():
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
