"""Episodes of many turns: tools, environments and agents. `episode.py` holds what they share. Imports no torch."""

from open_rl.environments.results import Step

__all__ = ["Step"]
