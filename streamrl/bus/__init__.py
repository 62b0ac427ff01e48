"""Two buses with one contract: NATS JetStream, and memory."""
