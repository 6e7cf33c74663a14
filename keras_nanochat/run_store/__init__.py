"""Run directories: their layout, fingerprint, checkpoints and report."""
