{
  "input": "in.jsonl",
  "output": "steps",
  "model": "echo",
  "seed": 1,
  "steps": [
    {
      "name": "each",
      "for_each": "parts",
      "prompt": "Say {{ item }}"
    },
    {
      "name": "then",
      "follows": "each",
      "prompt": "Why {{ item }}?"
    }
  ],
  "token_prices": [
    200000,
    200000
  ],
  "max_tokens": 2
}
