"""The server's gRPC transport, and its clients."""
