"""Ways to make a patch, and the choice among their candidates."""
