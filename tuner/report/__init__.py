"""What a database says, for people to read."""
