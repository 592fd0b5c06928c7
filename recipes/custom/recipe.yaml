# A named-entity tagger learns a new kind of text and keeps an old one, through a loss function of its own.
model_name_or_path: dslim/bert-base-NER
row_loss: token_loss.py:token_loss
train: data/new.jsonl # Each row has a list of tokens, and a list of tags that names one of the model's for each.
protect:
  news: data/old.jsonl
lora: {r: 16, lora_alpha: 32, target_modules: [query, value]}

output_dir: runs/custom
learning_rate: 5e-4
max_steps: 200
