"""Tasks that rasteer makes itself."""
