"""What runs leave on disk: their folders, records, configs and checkpoints, and how a later start goes on from them.

`forms.py` declares what is stored. `migrations.py` brings older forms up to date as they are read, and is the only
code that knows about them. `earlier_releases.py` knows how older releases read data and trained.
"""
