"""Streaming readers of text, JSON, CSV, Arrow and parquet files."""
