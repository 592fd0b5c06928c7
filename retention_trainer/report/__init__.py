"""From measurements on held-out rows to a verdict, and its forms: JSON and the terminal."""
