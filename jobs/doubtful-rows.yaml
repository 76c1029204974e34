# A small classifier labels every review, and a language model gets those of which it is not sure.
input: reviews.jsonl
output: ../results/doubtful-rows.parquet
steps:
  - name: small
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    task: classify
  - name: large
    when: small.score < 0.999
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    prompt: "Review: {{ text }}\n\nIs this review positive or negative? Answer in one word."
    choices: [Positive, Negative]
    scores: true
