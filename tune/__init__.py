"""Sweeps on Ray Tune, and reports that say whether a difference between runs is real."""
