"""Shape from polarization: networks, training, evaluation and clothed refinement."""
