"""What `adapt` does, one file per step. Start reading at `algorithm.py`."""
