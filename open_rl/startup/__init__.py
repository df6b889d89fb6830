"""What `run.py` does before the first step: check everything, find where to start, and build the parts."""
