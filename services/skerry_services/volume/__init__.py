"""The volume service: the btrfs pool that holds images, disks and snapshots as plain files.

It copies and clones those files, and never mounts or parses one.
"""
