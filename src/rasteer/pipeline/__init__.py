"""`repair` and `compare`, as short lists of stages that pass typed values in memory."""
