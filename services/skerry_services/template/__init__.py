"""The template service: the node's templates, and the base snapshots that creates restore."""
