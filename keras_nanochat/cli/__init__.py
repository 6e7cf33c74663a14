"""Argument parsing and printing for `keras-nanochat`. Only running a command imports Keras."""
