"""The lens, component scores and ranking."""
