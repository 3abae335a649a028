"""What a function handles and where it comes from. Imports pydantic and nothing of AWS."""
