"""Tests of whether the views of a take agree, and of why they do not."""
