input: tickets.jsonl
output: ../results/ticket-relevance.parquet
model: cross-encoder/ms-marco-MiniLM-L6-v2
task: rerank
query: Which tickets are about a printer?
