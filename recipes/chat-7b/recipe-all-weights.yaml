# A 7B chat model trains all its weights on eight GPUs, and keeps its own answers:
#   accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m retention_trainer train THIS_FILE
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
model_init_kwargs: {dtype: bfloat16} # Mapped, not copied by each process. FSDP then trains them in float32.
train: data/train.jsonl # messages, or prompt and completion
protect:
  skills: {path: data/prompts.jsonl, split_by: skill} # At least 300 prompts of each skill.

output_dir: runs/all-weights
learning_rate: 1e-5
warmup_steps: 0.03
num_train_epochs: 1
bf16: true
gradient_checkpointing: true
per_device_train_batch_size: 8
per_device_eval_batch_size: 4
max_new_tokens: 256
save_steps: 100
save_total_limit: 3
