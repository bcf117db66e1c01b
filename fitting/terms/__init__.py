"""Residual terms: each measures how a posed body disagrees with one kind of observation.

To add a term, write a module with a class that implements `base.ResidualTerm` and a function that
builds its instances from a `base.TermContext`. Then add a row to `registry.RESIDUAL_TERMS`.
"""
