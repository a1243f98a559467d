"""Rules that tell a good output from a bad one, without knowing the answer."""
