# Every answer follows the schema, and arrives typed in the column `parsed`.
input: tickets.jsonl
output: ../results/ticket-fields.parquet
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: "Describe this support ticket as JSON: {{ text }}"
json_schema: ticket-fields.json
max_tokens: 100
temperature: 0
