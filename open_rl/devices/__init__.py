"""What depends on the hardware: choosing the device, its memory, and refusing GPUs that do not work."""
