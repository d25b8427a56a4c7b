"""Removes all that a stack holds in the kernel. What it has stored is left alone."""

from skerry_common import files
from skerry_common.layout import Layout
from skerry_dataplane import machines
from skerry_services.network import namespaces
from skerry_services.volume import mounting


def sweep(layout: Layout) -> None:
    """The stack's services must have stopped."""
    machines.remove_all(layout)
    namespaces.remove_all(layout)
    mounting.unmount(layout)
    files.remove_tree(layout.runtime)
