# A text classifier that knows 135 intents learns 15 more. Each old intent is a constraint.
model_name_or_path: old # A folder with the classifier and its tokenizer.
train: data/new.jsonl # text and label
eval: data/new_eval.jsonl
protect:
  intents: {path: data/old.jsonl, eval: data/old_eval.jsonl, split_by: label}

output_dir: runs/intents
learning_rate: 5e-5
num_train_epochs: 3
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
logging_steps: 50
