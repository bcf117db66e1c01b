"""Gauss-Newton solvers for pose and shape, and the pose and acceleration priors."""
