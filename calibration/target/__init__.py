"""Detection of the calibration board in images and takes."""
