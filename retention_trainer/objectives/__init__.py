"""What depends on the kind of model: encoding rows, collating them, their logits and their answers."""
