"""The model: a pipe is a graph of steps, and a pass over it is an index or a stream."""
