"""The steps of a pipe. Each says only which items of its inputs make up its own."""
