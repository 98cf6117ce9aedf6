"""The commands that may use Ray or MLflow."""
