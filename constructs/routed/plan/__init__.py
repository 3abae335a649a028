"""What a registry means: its settings and its mistakes. The construct, the harness and the command share it."""
