"""Fixed effects that are solved away, so that `solve` and `sandwich` see only the slopes.

Let w be each row's curvature at the joint root, and x̃ what a w-weighted regression on the effects
leaves of x. The model on x̃, with the rest of the predictor as an offset, has the same root, and
each row has the same influence on it, as with a dummy for every level.
"""
