"""`nc.vmap`: a JAX function for one member becomes one native loop over many. See docs/architecture.md."""
