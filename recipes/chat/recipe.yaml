# A chat model learns to write shell commands, and keeps its own answers to the built-in prompts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train: data/new.jsonl # prompt and completion, or messages
eval: data/new_eval.jsonl
protect:
  starter: starter:chat,instructions,reasoning,code # Plain "starter" has all nine topics.
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/chat
learning_rate: 3e-4
max_steps: 100
per_device_train_batch_size: 4
logging_steps: 20
