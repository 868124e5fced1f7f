"""Bounds and l1 penalties, under which a parameter may rest at a corner and not at a root."""
