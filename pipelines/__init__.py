"""Ray Data, Ray Train and MLflow: where the work of the library is placed, restarted and tracked."""

SHIPS_WITH_YOLOFORMER = True  # tells this package from a user's own of the same name
