"""The annotation pipeline: a declared sequence of stages, and the code that they share.

`stage` defines a stage and derives its cache key, `stages` holds one module for each stage, and
`sequence` lists them in execution order.
"""
