"""Camera poses and clocks from the 2D keypoints of people. It takes and returns arrays."""
