# Writes questions on each document, answers each, and keeps those that the model finds supported by the text.
input: documents.jsonl
output: ../results/questions-and-answers.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
temperature: 0
max_tokens: 100
steps:
  - name: quiz
    prompt: "{{ text }}\n\nWrite questions that this text answers."
    json_schema: questions.json
  - name: answer
    for_each: quiz.parsed.questions
    prompt: "{{ text }}\n\nAnswer in one sentence: {{ item }}"
  - name: check
    follows: answer
    prompt: Is your answer supported by the text? Say Yes or No.
    choices: ["Yes", "No"]
    scores: true
  - name: short
    where: check.scores.Yes > 0.5
    follows: answer
    prompt: Say that in as few words as you can.
    max_tokens: 20
