"""What the ops are written on: the protocol of a tensor, and the builder that applies other ops."""
