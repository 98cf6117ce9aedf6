"""Building datasets, and turning them into training batches."""
