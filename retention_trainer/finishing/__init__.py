"""What `auto` does to the weights besides adding a gradient, and above all the choice of those to save."""
