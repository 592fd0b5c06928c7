# A release ran this with a random Llama, and left what is beside it. Later releases must open all that, so never rerun it.
model_name_or_path: old
train: new.jsonl
protect:
  given: old.jsonl
  own: {path: prompts.jsonl, answers: model}
output_dir: run
reference_cache_dir: cache
max_steps: 3
per_device_train_batch_size: 2
learning_rate: 0.05
max_new_tokens: 2
use_cpu: true
