"""Accuracy, guard text and KL."""
