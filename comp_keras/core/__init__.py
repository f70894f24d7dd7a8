"""Helpers that know nothing of our models or data: checks, labels, files and distribution."""
