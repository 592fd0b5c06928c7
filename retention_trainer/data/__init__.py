"""Files and datasets to examples: reading the rows, and recognising their columns."""
