"""Reading the recordings of RGB-D cameras in place, without their vendors' SDKs."""
