"""Containers of any type: walking them, and reading them as records."""
