"""What an app promises to others: its schemas, its documents, and whether a change keeps the promise."""
