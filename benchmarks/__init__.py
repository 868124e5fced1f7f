"""Timings and long simulations. Each module in `__main__.SUITE` has `run(quick) -> list[dict]`."""
