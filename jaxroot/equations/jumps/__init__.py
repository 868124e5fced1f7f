"""Equations that jump as θ moves: finding the jumps, and smoothing them."""
