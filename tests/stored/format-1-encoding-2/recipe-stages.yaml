# The same release ran this into `stages`. The first stage's results and the second's first checkpoint were kept.
model_name_or_path: old
stages:
  - {name: first, train: old.jsonl}
  - {name: second, train: later.jsonl}
output_dir: stages
reference_cache_dir: stages-cache
max_steps: 2
save_steps: 1
per_device_train_batch_size: 2
learning_rate: 0.05
max_new_tokens: 2
use_cpu: true
