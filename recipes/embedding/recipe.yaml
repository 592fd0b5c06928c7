# An embedding model learns to find shell commands, and keeps finding Wikipedia's passages.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
objective: embedding
train: data/new.jsonl # anchor and positive
eval: data/new_eval.jsonl
protect:
  old: {path: data/old.jsonl, eval: data/old_eval.jsonl, group_by: positive} # Texts alone hold an index's vectors.

output_dir: runs/embedding
learning_rate: 1e-4
max_steps: 60
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
