# A backbone learns intents domain by domain. Each stage's classes are protected in all later ones.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
stages:
  - {name: banking, train: {path: data/banking.jsonl, split_by: label}, eval: data/banking_eval.jsonl}
  - {name: travel, train: {path: data/travel.jsonl, split_by: label}, eval: data/travel_eval.jsonl}
  - {name: home, train: {path: data/home.jsonl, split_by: label}, eval: data/home_eval.jsonl}

output_dir: runs/stages
learning_rate: 3e-4
max_steps: 120
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
logging_steps: 40
