"""The commands for sweeps, reports and tracking."""
