"""`diff`: compares one model between two backends or dtypes, with equal weights and inputs."""
