"""From a prompt and its settings to a checked `Request`."""
