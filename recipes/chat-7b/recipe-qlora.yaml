# A 7B chat model learns with QLoRA on one GPU, and keeps its own answers. Needs bitsandbytes.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
model_init_kwargs:
  dtype: bfloat16
  quantization_config:
    load_in_4bit: true
    bnb_4bit_quant_type: nf4
    bnb_4bit_use_double_quant: true
    bnb_4bit_compute_dtype: bfloat16
train: data/train.jsonl # messages, or prompt and completion
protect:
  skills: {path: data/prompts.jsonl, split_by: skill} # At least 300 prompts of each skill.
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/qlora
learning_rate: 2e-4
num_train_epochs: 1
bf16: true
gradient_checkpointing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
per_device_eval_batch_size: 2
max_new_tokens: 256
save_steps: 100
save_total_limit: 3
