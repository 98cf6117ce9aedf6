"""The public calls for sweeps, reports and tracking."""
