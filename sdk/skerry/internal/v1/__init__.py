"""Generated from protos/skerry/internal/v1 by scripts/generate."""
