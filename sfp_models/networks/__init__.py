"""The normal networks (stage 1), the body networks (stage 2) and their losses."""
