"""Ray Data, Ray Train and MLflow: where the work of the library is placed, restarted and tracked."""
