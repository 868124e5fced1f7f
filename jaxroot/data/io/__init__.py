"""Reading files, and the batches of a stream."""
