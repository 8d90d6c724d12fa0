"""Columns made from those of other tables, with no value copied."""
