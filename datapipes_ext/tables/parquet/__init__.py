"""Parquet files as one table: finding them, their footers and schemas, and reading their rows."""
