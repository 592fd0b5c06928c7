# Whisper learns spoken digits, and keeps transcribing sentences.
model_name_or_path: openai/whisper-tiny
processor_kwargs: {language: en}
train: data/new.parquet # audio and text
eval: data/new_eval.parquet
protect:
  old: {path: data/old.parquet, eval: data/old_eval.parquet} # Audio alone will do.

output_dir: runs/speech
learning_rate: 2e-5
max_steps: 24
per_device_train_batch_size: 4
