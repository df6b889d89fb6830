"""What samples: token ids in, token ids out. `interface.py` says what an engine is."""
