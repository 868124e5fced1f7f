"""From a formula and a table to design matrices.

formulaic parses the formula, decides which columns keep the rank full, and supplies the transforms
and contrasts. The matrices are put together here, so as to be sparse or streamed.
"""
