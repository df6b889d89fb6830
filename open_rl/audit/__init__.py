"""Scores cheap tricks with a run's own rewards, before any training.

`rows.py` draws the rows, `forms.py` and `tricks.py` write the answers, `trial.py` has them scored, `scale.py` says how
much is too much, and `findings.py` draws the conclusions, which `summary.py` puts into words.
"""
