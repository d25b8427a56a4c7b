"""PostgreSQL: what users asked for. One module per resource, and the lifecycle that binds them."""
