"""One module for each command, and the run directory that they write."""
