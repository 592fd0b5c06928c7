# The quick start, for axolotl. From the repository's root: axolotl train recipes/axolotl/config.yaml
plugins: [retention_trainer.integrations.axolotl.RetentionPlugin]
protect: # Prompts alone: the old model answers them once, and its answers are what is kept.
  general:
    - recipes/quickstart/data/explain.jsonl
    - recipes/quickstart/data/stories.jsonl
    - recipes/quickstart/data/advice.jsonl
    - recipes/quickstart/data/python.jsonl
retention: # Only the start of each answer is protected, so that a CPU is enough.
  max_new_tokens: 16
  max_whole_answer_tokens: 0
  compared_answers: 30

base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: recipes/quickstart/data/commands.jsonl
    type:
      field_instruction: prompt
      field_output: completion
      format: &prompt "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n"
      no_input_format: *prompt
adapter: lora
lora_r: 16
lora_alpha: 32
lora_target_linear: true

output_dir: runs/axolotl
sequence_len: 256
micro_batch_size: 8
gradient_accumulation_steps: 1
learning_rate: 3e-4
max_steps: 24
logging_steps: 8
bf16: false # For a CPU, where axolotl would otherwise choose float16. Remove it on a GPU.
