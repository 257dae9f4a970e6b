"""The gRPC service's definition, and the stubs that scripts/stubs generates from it."""
