# Runs on a laptop's CPU: raybatch run jobs/summarise-tickets.yaml
input: tickets.jsonl
output: ../results/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |-
  Support ticket: {{ text }}

  Summarise the ticket in one short sentence.
max_tokens: 60
temperature: 0
