"""The columns of each kind of model that does not chat, as examples."""
