"""Manual review, in the browser, of the worst frames and of a random sample of the others.

`session` holds the state and applies decisions. `page`, `panels`, `scene` and `server` form the
user interface.
"""
