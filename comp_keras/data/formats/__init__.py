"""`read_boxes`: one small reader per label format, and the steps that they share."""
