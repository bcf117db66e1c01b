"""Images for people to look at, in 8-bit BGR. These modules need only NumPy and OpenCV."""
