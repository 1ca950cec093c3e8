"""Runs that try to make Leveret lose a message (`python -m chaos`) or leak (`python -m chaos.soak`)."""
