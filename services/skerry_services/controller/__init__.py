"""The controller: places sandboxes, and makes the nodes match what PostgreSQL says is wanted."""
