"""The public calls that need neither Ray nor MLflow, and what all public calls share."""
