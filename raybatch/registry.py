"""Lists the tasks, engines and input formats. A new one is a module, and a line here.

They are named and not imported, so that `raybatch --help` loads none of them.
"""

TASKS = {
    "generate": "raybatch.tasks.generate:Generate",
    "embed": "raybatch.tasks.pooling:Embed",
    "classify": "raybatch.tasks.pooling:Classify",
    "rerank": "raybatch.tasks.pooling:Rerank",
}
DEFAULT_TASK = "generate"
DEFAULT_TASK_OF_A_PREDICTOR = "classify"

# What a Status shows in a notebook. It needs the tasks, which lie above it.
REPORT = "raybatch.evaluation.report:in_a_notebook"

# The choices of --engine. Under auto, a job gets the first that suits it.
ENGINES = {
    "vllm": "raybatch.engines.vllm",
    "transformers": "raybatch.engines.embedded",
}
# Each is chosen by the job field of its name.
ENGINES_OF_FIELDS = {
    "predictor": "raybatch.engines.predictor",
    "endpoint": "raybatch.engines.endpoint",
}

# Stored runs hold these names.
FORMATS = {
    "jsonl": "raybatch.inputs.jsonl:FORMAT",
    "array": "raybatch.inputs.jsonl:ARRAY_FORMAT",
    "parquet": "raybatch.inputs.parquet:FORMAT",
    "csv": "raybatch.inputs.csv:FORMAT",
    "image": "raybatch.inputs.text_and_images:IMAGE_FORMAT",
    "arrow": "raybatch.inputs.arrow_ipc:FORMAT",
    "xlsx": "raybatch.inputs.excel:FORMAT",
    "delta": "raybatch.inputs.table_formats:DELTA_FORMAT",
    "text": "raybatch.inputs.text_and_images:TEXT_FORMAT",
    "documents": "raybatch.inputs.documents:FORMAT",
}
# The choices of --input-format, each with the format that reads it.
INPUT_FORMATS = {name: name for name in FORMATS if name != "array"} | {"json": "jsonl", "tsv": "csv"}
# An output with one of these is a single file.
OUTPUT_SUFFIXES = (".jsonl", ".parquet", ".csv", ".xlsx")
