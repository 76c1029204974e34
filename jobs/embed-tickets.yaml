input: tickets.jsonl
output: ../results/ticket-vectors.parquet
model: sentence-transformers/all-MiniLM-L6-v2
task: embed
