"""The trainer of the thin filter: `python -m tools.thin_filter DATA`."""
