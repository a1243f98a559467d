"""A patch, the kinds of change that it holds, and its files. Reading one imports no torch."""
