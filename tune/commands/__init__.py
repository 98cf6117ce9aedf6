"""The commands for sweeps and reports."""
