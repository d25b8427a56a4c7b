apiVersion: v2
name: skerry
description: Self-hosted microVM sandboxes for AI agents
type: application
version: 0.1.0
appVersion: 0.1.0
# A node's services are sidecars, so that they outlast the hook that empties it.
kubeVersion: ">=1.30.0-0"
