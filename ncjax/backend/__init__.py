"""Array layouts, loops, and all that is known about XLA. Nothing here knows of networks."""
