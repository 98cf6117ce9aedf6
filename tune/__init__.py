"""Sweeps on Ray Tune, and reports that say whether a difference between runs is real."""

SHIPS_WITH_YOLOFORMER = True  # tells this package from a user's own of the same name
