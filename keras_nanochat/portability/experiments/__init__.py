"""The lab: portability experiments, their runtimes and their verdicts."""
