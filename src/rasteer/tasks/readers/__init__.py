"""One reader for each kind of source. Each yields records, with words that say where each one is."""
