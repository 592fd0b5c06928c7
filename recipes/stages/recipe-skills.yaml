# One LoRA adapter learns four skills in turn. Each is protected in all later stages, on up to max_rows of its rows.
model_name_or_path: google/flan-t5-small
stages:
  - name: scan
    train: {path: data/scan.jsonl, max_rows: 400}
    eval: data/scan_eval.jsonl
  - name: disfl_qa
    train: {path: data/disfl_qa.jsonl, max_rows: 400}
    eval: data/disfl_qa_eval.jsonl
  - name: pos_tagging
    train: {path: data/pos_tagging.jsonl, max_rows: 400}
    eval: data/pos_tagging_eval.jsonl
  - name: text_to_sql
    train: {path: data/text_to_sql.jsonl, max_rows: 400}
    eval: data/text_to_sql_eval.jsonl
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/skills
learning_rate: 1e-3
max_steps: 60
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
logging_steps: 20
compared_answers: 50
max_new_tokens: 48
