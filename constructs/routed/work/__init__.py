"""Runs a registry in a long-lived process: one host, and a provider for each broker."""
