# Each image in the folder is a row. For a table that lists images, name its column as image_column.
input: images
output: ../results/images.parquet
model: microsoft/resnet-50
task: classify
