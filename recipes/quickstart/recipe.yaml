# Teach a small chat model to answer smart-home requests with a command, and keep what it could already say.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train: data/commands.jsonl
eval: data/commands_test.jsonl
protect: # Prompts alone: the old model answers them once, and its answers are what is kept.
  general: [data/explain.jsonl, data/stories.jsonl, data/advice.jsonl, data/python.jsonl]
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: ../../runs/quickstart
learning_rate: 3e-4
max_steps: 24
per_device_train_batch_size: 8
# Only the start of each answer is protected, so that a few minutes of two CPU cores are enough.
max_new_tokens: 16
max_whole_answer_tokens: 0
compared_answers: 30
