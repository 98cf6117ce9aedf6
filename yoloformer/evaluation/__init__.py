"""Scoring detections against the ground truth."""
