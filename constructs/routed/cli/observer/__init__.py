"""A folder that goes on the PYTHONPATH of an app, for the one module in it."""
