"""The train module and the Trainer around it, with checkpoints and resume."""
