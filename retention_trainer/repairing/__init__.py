"""Training back what a fine-tune forgot, from the fine-tuned weights."""
