"""The sums over one batch of rows."""
