{
  "input": "in.jsonl",
  "output": "program",
  "model": "echo",
  "seed": 1,
  "token_prices": [
    200000,
    200000
  ],
  "max_tokens": 2,
  "hooks": "program.py"
}
