"""Build a dataset in PHSPD's layout from a study's takes.

`takes` splits each take into `chunks`, whose `images` and `labels` are written on workers.
`release` maintains the manifest and the other files that describe the whole dataset.
"""
