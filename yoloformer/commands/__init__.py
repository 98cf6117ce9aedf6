"""The commands that need neither Ray nor MLflow."""
