input: openai-batch.jsonl
output: ../results/openai-batch.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
