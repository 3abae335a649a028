"""Runs the records of an invocation, and settles each: it is acknowledged, retried or dead-lettered.

Start at `process.py`. Everything here reports to the invocation's `Ledger`.
"""
