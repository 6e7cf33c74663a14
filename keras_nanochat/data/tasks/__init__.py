"""Benchmark tasks, RL problems and generated conversations."""
