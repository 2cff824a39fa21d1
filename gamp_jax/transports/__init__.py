"""A transport carries messages across edges: by stored matrices, lazy ones, or in the limit."""
