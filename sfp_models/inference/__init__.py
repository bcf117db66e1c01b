"""Inference with a trained run: reading input images and applying the networks."""
