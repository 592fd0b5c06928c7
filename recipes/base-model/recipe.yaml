# A base model goes on pre-training, and keeps text that it samples itself.
model_name_or_path: distilbert/distilgpt2
train: data/new.jsonl # text
eval: data/new_eval.jsonl
protect: {starter: starter} # The default.

output_dir: runs/base-model
learning_rate: 5e-5
max_steps: 60
per_device_train_batch_size: 4
logging_steps: 20
