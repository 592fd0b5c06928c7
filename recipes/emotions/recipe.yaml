# A classifier that gives a text any of 22 labels learns six more. Each old label is a constraint.
model_name_or_path: old # A folder with the classifier and its tokenizer.
train: data/new.jsonl # text, and a list of labels. It need not name the old ones.
eval: data/new_eval.jsonl
protect:
  old: {path: data/old.jsonl, eval: data/old_eval.jsonl}
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/emotions
learning_rate: 1e-3
max_steps: 200
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
