"""Running the backbone once per image, and keeping what it gave on disk."""
