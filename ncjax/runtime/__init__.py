"""The host: what a user's functions trace to, the programs found by it, and the devices that run them."""
