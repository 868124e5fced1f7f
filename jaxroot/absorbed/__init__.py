"""Fixed effects that are solved away, so that `solve` and `sandwich` see only the slopes.

At any slopes, the effects have a root of their own. Let w be each row's curvature there, and x̃ what
a w-weighted regression on the effects leaves of x. The model on x̃, with the rest of the predictor
as an offset, has the G, A and influences of the slopes in a fit with a dummy for every level.
"""
