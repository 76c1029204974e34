# Draws eight solutions to each question, and writes the correct ones for fine-tuning, as `messages` beside `error`.
# The input has the columns of GSM8K, so one of its files may take its place.
input: word-problems.jsonl
output: ../results/correct-solutions.jsonl
model: ibm-granite/granite-4.0-350m
hooks: correct_solutions.py
system: Solve the problem step by step, and end with the number alone.
temperature: 0.8
max_tokens: 300
seed: 0
