"""Files and datasets in, rows out."""
