"""What runs in Lambda: the dispatcher, its transports and its batch loops."""
