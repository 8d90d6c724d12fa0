"""Where items come from: datasets, tables, Parquet files, iterables and torch's graphs."""
