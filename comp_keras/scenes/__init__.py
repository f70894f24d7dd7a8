"""The objects of a photo: what is seen of each, what is hidden, and which is in front."""
