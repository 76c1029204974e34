# Two turns of a conversation, and a judge. The rows have the shape of MT-Bench's questions. Then:
# raybatch eval results/judged.parquet --metric mean --column judge.response --by category
input: conversations.jsonl
output: ../results/judged.parquet
model: HuggingFaceTB/SmolLM2-135M-Instruct
temperature: 0
max_tokens: 64
steps:
  - name: first
    prompt: "{{ turns[0] }}"
  - name: second
    follows: first
    prompt: "{{ turns[1] }}"
  - name: judge
    prompt: |-
      User: {{ turns[0] }}
      Assistant: {{ first.response }}
      User: {{ turns[1] }}
      Assistant: {{ second.response }}

      How good is the assistant's second answer, from 1 to 5? Give only the number.
    choices: [1, 2, 3, 4, 5]
    scores: true
