"""Moving batches: to a device, ahead of the consumer, and between processes."""
