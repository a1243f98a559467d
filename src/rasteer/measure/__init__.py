"""Accuracy, guard text and drift."""
