"""The code that runs messages, on Lambda and in the worker.

A host turns what it receives into records, and calls `settle.process`. There, `route` finds each record's handler, and
the `ledger` says which records are final. The others are retried or dead-lettered through an inbox.
"""
