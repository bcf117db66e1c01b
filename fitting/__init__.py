"""Fit a body model to multi-view observations with a Gauss-Newton solver.

The package takes and returns arrays; it knows nothing of takes or cameras. Start with
`fitting.fitter.BodyFitter`.

- `model`: the body model, its clothing, markers and motion.
- `terms`: the residual terms, and the table that lists them.
- `optimization`: the pose and shape solvers, and their priors.
"""
