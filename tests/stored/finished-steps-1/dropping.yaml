{
  "input": "in.jsonl",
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
      "prompt": "Why {{ item }}?",
      "where": "item != 'a'"
    }
  ]
}
