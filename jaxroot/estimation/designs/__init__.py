"""Tables that say how they came about: surveys, learnt columns and predicted values.

Stacks of formulas are here too, since they also read a table more than once.
"""
