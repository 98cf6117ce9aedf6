"""Scoring detections against the truth."""
