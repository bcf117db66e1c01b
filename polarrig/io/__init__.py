"""Readers and writers of external file formats: calibrations, images, videos and keypoints."""
