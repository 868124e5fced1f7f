"""What `make accelerator` runs on a GPU or a TPU. It needs only jaxroot, JAX and optax.

The tables' budgets add up to 560 s, and one passes what it leaves to the next. Work is done in
other processes, which are ended when the time is up.
"""
