# flan-t5-small learns to write shell commands with LoRA, and keeps four skills.
model_name_or_path: google/flan-t5-small
train: data/nl2bash.jsonl # prompt and completion
eval: data/nl2bash_eval.jsonl
protect:
  skills: {path: data/skills.jsonl, eval: data/skills_eval.jsonl, split_by: skill}
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/seq2seq
learning_rate: 1e-3
max_steps: 100
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
logging_steps: 20
max_new_tokens: 32
