"""The Trainer, its hooks, its two loaders and the train module."""
