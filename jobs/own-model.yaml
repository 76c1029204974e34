# First: python jobs/own_model.py results
# Then:  raybatch eval results/own-model.parquet --reference ring
input: ../results/points.parquet
output: ../results/own-model.parquet
model: ../results/rings.pt
predictor: own_model.py
batch_size: 256
# On a GPU, four replicas can share it:
# concurrency: 4
# gpus_per_replica: 0.25
