# Two replicas of four GPUs each, so eight GPUs in all. Put your own bucket in the place of my-bucket.
#   raybatch copy-model Qwen/Qwen2.5-72B-Instruct s3://my-bucket/models/qwen2.5-72b
#   raybatch plan jobs/large-model-from-s3.yaml --gpu H100 --address "$RAYBATCH_ADDRESS"
#   raybatch submit jobs/large-model-from-s3.yaml --wait
input: s3://my-bucket/tickets/
output: s3://my-bucket/results/ticket-summaries
model: s3://my-bucket/models/qwen2.5-72b
system: You summarise support tickets in one sentence.
prompt: "{{ text }}"
max_tokens: 120
temperature: 0
concurrency: 2
tensor_parallel_size: 4
engine_kwargs:
  load_format: runai_streamer
  max_model_len: 8192
