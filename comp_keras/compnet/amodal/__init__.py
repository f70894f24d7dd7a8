"""The box method."""
