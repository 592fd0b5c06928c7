"""Plugins for other training tools. Nothing else in the package imports them."""
