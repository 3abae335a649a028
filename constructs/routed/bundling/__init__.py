"""Reads a function's registry and builds its assets, with uv and without Docker or CDK."""
