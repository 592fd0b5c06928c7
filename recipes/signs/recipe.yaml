# An image classifier that knows 37 traffic signs learns six more. Each old class is a constraint.
model_name_or_path: old # A folder with the classifier and its image processor.
train: {path: data/new.parquet, columns: {label: name}} # Or a folder with one folder of images for each class.
eval: {path: data/new_eval.parquet, columns: {label: name}}
protect:
  signs:
    path: data/old.parquet
    eval: data/old_eval.parquet
    columns: {label: name}
    split_by: label
    group_by: track # The frames of one track show one sign, so they share a role.

output_dir: runs/signs
learning_rate: 5e-5
num_train_epochs: 3
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
logging_steps: 50
