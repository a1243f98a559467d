"""The Hugging Face folder that an export starts from, whatever form the model came in."""
