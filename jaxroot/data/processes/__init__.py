"""Rows that the processes of one `jax.distributed` job hold between them."""
