# Extracts each order. An answer that fails a validator goes back to the model with the error, at most twice.
input: orders.jsonl
output: ../results/orders.csv
model: ibm-granite/granite-4.0-350m
hooks: extract_and_repair.py
temperature: 0
max_tokens: 100
