"""Reading a flat table with an id column: its schema, its encoding, and each id's history."""
