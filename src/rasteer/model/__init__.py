"""The only code that knows how a transformers model is built."""
