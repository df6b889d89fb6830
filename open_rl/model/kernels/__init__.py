"""Code for one kind of device. The model computes the same without it."""
