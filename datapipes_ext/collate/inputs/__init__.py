"""The forms that a batch comes in, and how each is brought to one that a reader takes."""
