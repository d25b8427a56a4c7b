"""The volume service: the btrfs pool that holds images, disks and snapshots as plain files,
and the transfer of snapshots to and from the object store.

It copies and clones those files, and never mounts or parses one.
"""
