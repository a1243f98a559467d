"""Frozen, validated settings for each command and method: every default and tuned constant. No torch."""
