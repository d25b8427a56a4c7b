"""The vm service: the lifecycle of one node's sandboxes, on the controller's commands."""
