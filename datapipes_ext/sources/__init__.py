"""Where batches come from: tables, Parquet files and the plan of an epoch."""
