"""A model behind an OpenAI-compatible server, as one more source of predictions for the verdict."""
