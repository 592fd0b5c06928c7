# DETR learns three kinds of blood cell, and keeps COCO's classes. Its ResNet needs timm.
model_name_or_path: facebook/detr-resnet-50
processor_kwargs: {size: {shortest_edge: 320, longest_edge: 480}} # Small enough for a CPU. Leave it out on a GPU.
train: data/new.parquet # image and objects, or COCO's JSON
eval: data/new_eval.parquet
protect:
  old: {path: data/old.parquet, eval: data/old_eval.parquet} # Images alone will do.
lora: {r: 16, lora_alpha: 32, target_modules: all-linear} # The ResNet stays as it is.

output_dir: runs/detection
learning_rate: 2e-4
max_grad_norm: 0.1
max_steps: 80
per_device_train_batch_size: 2
