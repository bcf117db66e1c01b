"""Export a study's labels in external formats.

`run.export` is the entry point. `formats` has the table of formats and one module for each, and
`exporter` defines the interface that they implement. `dataset` builds datasets in PHSPD's layout.
`removal` deletes takes that no longer count, and `loss` keeps damaged input from replacing a take.
"""
