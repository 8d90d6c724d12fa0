"""Pipes as the datasets of Hugging Face's `Trainer`. Nothing here imports transformers."""

from .mixin import TrainerMixin

__all__ = ["TrainerMixin"]
