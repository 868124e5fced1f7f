"""From a table and a formula to a result that predicts, and can be saved.

pandas and formulaic are imported only by `formulas/`, which is itself imported when first needed.
"""
