"""Integration of normals into depth: the linear baseline and clothed-mesh refinement."""
