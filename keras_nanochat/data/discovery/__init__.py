"""Finding and downloading the files of a dataset, and assigning them to splits."""
