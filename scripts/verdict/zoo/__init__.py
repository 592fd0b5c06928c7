"""Tiny models, changes to them whose harm is measured, and what `check` says of each."""

import os

# An edit can turn a path into what looks like a hub id, which must fail at once and not be looked up.
os.environ["HF_HUB_OFFLINE"] = "1"
