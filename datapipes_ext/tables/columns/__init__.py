"""How a table stores each type of column."""
