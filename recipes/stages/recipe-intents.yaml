# A backbone learns intents domain by domain. Each stage's classes are protected in all later ones.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
stages:
  - name: banking
    train: {path: data/banking.jsonl, split_by: label}
    eval: data/banking_eval.jsonl
  - name: credit_cards
    train: {path: data/credit_cards.jsonl, split_by: label}
    eval: data/credit_cards_eval.jsonl
  - name: kitchen_and_dining
    train: {path: data/kitchen_and_dining.jsonl, split_by: label}
    eval: data/kitchen_and_dining_eval.jsonl
  - name: home
    train: {path: data/home.jsonl, split_by: label}
    eval: data/home_eval.jsonl
  - name: auto_and_commute
    train: {path: data/auto_and_commute.jsonl, split_by: label}
    eval: data/auto_and_commute_eval.jsonl
  - name: travel
    train: {path: data/travel.jsonl, split_by: label}
    eval: data/travel_eval.jsonl
  - name: utility
    train: {path: data/utility.jsonl, split_by: label}
    eval: data/utility_eval.jsonl
  - name: work
    train: {path: data/work.jsonl, split_by: label}
    eval: data/work_eval.jsonl
  - name: small_talk
    train: {path: data/small_talk.jsonl, split_by: label}
    eval: data/small_talk_eval.jsonl
  - name: meta
    train: {path: data/meta.jsonl, split_by: label}
    eval: data/meta_eval.jsonl
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}

output_dir: runs/intents
learning_rate: 5e-4
max_steps: 100
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
logging_steps: 50
save_strategy: "no"
