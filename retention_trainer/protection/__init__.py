"""Protected tasks during a run: their rows, the old model's reference, the passes of a step, and the check."""
