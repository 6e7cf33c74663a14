"""Decoding: the engine, sampling, tools and chat."""
