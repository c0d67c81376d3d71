"""Only what Optimum imports to run a model. The optimisers are not here."""
