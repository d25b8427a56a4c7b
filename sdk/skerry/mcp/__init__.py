"""An agent's tools, over the Model Context Protocol.

The agent never holds the API key. It gets one sandbox, as its operator chose it, and no tool takes
a policy, a secret or a size. `session` is all that it can touch, and `tools` all that it can do.
"""
