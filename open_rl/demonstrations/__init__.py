"""The data of SFT and DPO, from a raw row to the sequences that are trained on.

    raw row ─reading.py─▶ Demonstrations ─encoding.py─▶ Sequences ─sets.py, batches.py─▶ Datums

Both steps are cached on disk, and read from there row by row.
"""
