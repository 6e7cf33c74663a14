"""Stored formats. Readers return configs, arrays and vocabularies, and writers lose no file."""
