"""From takes to labels: detection, gating, triangulation, clouds, review and export."""
