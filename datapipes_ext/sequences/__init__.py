"""Joining documents into the inputs of a language model."""
