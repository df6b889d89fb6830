"""Several processes as one job: children, signals, sockets, and what the ranks tell each other."""
