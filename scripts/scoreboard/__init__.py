"""Every setting of the manual, with the defaults, beside plain fine-tuning and distillation."""
