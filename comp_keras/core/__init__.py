"""What both methods share: the base model and its format, labels, checks and replicas."""
