"""The engine's thread: its commands, its loop of steps, and the jobs that those advance."""
