"""Ragged data: reading it, packing it and padding it."""
