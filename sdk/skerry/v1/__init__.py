"""Generated from protos/skerry/v1 by scripts/generate."""
