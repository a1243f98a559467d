"""Asking a person or a function which replies are right."""
