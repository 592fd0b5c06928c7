"""From measurements on held-out rows to a verdict, and its forms: JSON, the terminal, a page and the model card."""
