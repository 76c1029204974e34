# The reviews are made up and model-labelled. Then: raybatch eval results/reviews.parquet --reference sentiment
input: reviews.jsonl
output: ../results/reviews.parquet
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: classify
