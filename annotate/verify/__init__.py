"""Verify a dataset in PHSPD's layout, using only its own files.

`run.verify` is the entry point. `inventory` checks the files against the layout and the checksums,
`tables` checks the joints and parameters, and `consistency` checks them against the images.
"""
