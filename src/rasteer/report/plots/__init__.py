"""One function for each matplotlib figure. Each returns a Chart."""
