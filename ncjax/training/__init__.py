"""Training one member, in plain JAX: its job, an update, an epoch, a check, the loop and the `Run`."""
