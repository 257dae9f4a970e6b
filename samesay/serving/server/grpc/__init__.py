"""The gRPC transport, and its client."""
