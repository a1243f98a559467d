"""The pieces that every display is built from: words, escaping and terminal tables."""
