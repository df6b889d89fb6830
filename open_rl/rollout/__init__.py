"""The sampling engines, and the loader that turns prompts into batches."""
