"""Add takes that were recorded elsewhere to a study.

Each importer validates all of its input before it changes the study.
"""
