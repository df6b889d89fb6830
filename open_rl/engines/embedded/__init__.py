"""The engine that samples with the learners' own model."""
