# A named-entity tagger learns four new types. Each old type is a constraint.
model_name_or_path: dslim/bert-base-NER
train: data/new.jsonl # tokens and tags, or a CoNLL file. It need not tag the old types.
eval: data/new_eval.jsonl
protect:
  old: {path: data/old.jsonl, eval: data/old_eval.jsonl}

output_dir: runs/entities
learning_rate: 5e-5
num_train_epochs: 3
per_device_train_batch_size: 8
per_device_eval_batch_size: 64
