"""The guest agent: process 1 of every sandbox.

It runs from the read-only tools drive with its own Python, so it needs nothing from the template.
As process 1 it cannot be killed from inside, is passed over when memory runs out, and reaps every
orphan. It has one event loop, and threads for what waits on a disk. Every call can be repeated
safely, because a snapshot may cut any connection at any moment.
"""
