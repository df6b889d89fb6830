"""The training server: Tinker's API over the Learner. The client owns the loop and the learning rate.

A request passes from `routes` (HTTP) through `service` (what it means) and `sessions` (whose it is, and when its turn
comes) to `worker`, which has every rank carry it out on `models`.
"""
