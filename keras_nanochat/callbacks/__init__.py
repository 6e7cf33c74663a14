"""Callbacks for checkpoints, evaluation, metrics and progress."""
