"""The provider for NATS JetStream."""
