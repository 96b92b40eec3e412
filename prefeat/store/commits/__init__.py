"""What a store holds at any moment: its commits, and the schema and ledgers in them."""
