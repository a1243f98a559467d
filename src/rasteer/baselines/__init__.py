"""Rivals and controls, for `compare` alone."""
