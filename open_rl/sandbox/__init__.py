"""Runs model-written Python in a confined process. Start with `client.py`.

`zygote.py`, and what it imports, run in a bare interpreter: they use the standard library and the two bindings alone.
"""
