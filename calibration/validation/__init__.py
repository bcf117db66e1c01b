"""Measurement and presentation of the errors of a calibration."""
