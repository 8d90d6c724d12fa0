"""`MultiEmbeddingTensor`, and building it from batches."""
