# A CLIP model gets better at four traffic signs that it knows poorly. Each of the other 39 is a constraint.
model_name_or_path: old # A folder with a CLIPModel and its processor.
train: data/weak.parquet # Rows of image with label, caption or both.
eval: data/weak_eval.parquet
protect:
  signs:
    path: data/others.parquet # Rows of image and label, classified zero-shot.
    eval: data/others_eval.parquet
    split_by: label
    group_by: track # The frames of one track show one sign, so they share a role.

class_prompt: "a photo of a {} sign"
# class_head_rank: 32 # A text head for each class, saved beside the model.

output_dir: runs/clip
learning_rate: 3e-4
max_steps: 200
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
logging_steps: 50
