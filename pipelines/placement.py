"""Where a command runs, as far as that can be known without importing Ray."""

import os


def on_a_cluster() -> bool:
    """`ray job submit` sets the address for its jobs. A user may set it too, on one of a cluster's nodes."""
    return os.environ.get("RAY_ADDRESS", "local") != "local"
