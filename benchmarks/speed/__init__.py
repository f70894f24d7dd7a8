"""Speed and memory against their targets. Both sides of a ratio come from one run."""
