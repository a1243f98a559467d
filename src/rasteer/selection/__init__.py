"""Choosing among candidates, the KL budget and the significance test: one copy for every command."""
