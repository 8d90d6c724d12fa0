"""Features for recommenders: from words and numbers to ids, and from ids to TorchRec's form."""
