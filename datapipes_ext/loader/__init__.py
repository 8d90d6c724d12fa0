"""`Loader`, which runs a pipe in workers and moves its batches."""

from .loader import Loader

__all__ = ["Loader"]
