"""The host: what a user's functions trace to, and the compiled programs that are found by it."""
