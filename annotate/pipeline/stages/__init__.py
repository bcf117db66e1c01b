"""One module for each annotation stage. `annotate.pipeline.sequence` lists their order."""
