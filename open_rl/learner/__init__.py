"""Trains a model on data. It knows no Trainer, schedule, engine or reward. Start with `learner.py`."""
