"""Files and datasets in, token arrays out."""
