"""`pack_sequences`: filling rows of tokens with documents, from each kind of source."""
