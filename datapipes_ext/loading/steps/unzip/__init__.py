"""`unzip`. Its columns are read apart, by index or as streams, or are zipped again."""
