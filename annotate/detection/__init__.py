"""Find and track people in the colour images: 2D detectors, association, subject selection."""
