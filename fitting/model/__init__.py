"""The body model: shape, pose, clothing, skinned points, markers and motion."""
