"""The data plane: a node's VMM processes, and every stream to a guest agent.

`machines` owns the set of VMs. Each `machine` is a VMM process in a `jail` and a `cgroup`, driven
by one of the drivers in `vmm`. `agent` speaks to the guest, and trusts nothing that it answers.
VMs are not this process's to keep: they outlive it, and its successor adopts them.
"""
