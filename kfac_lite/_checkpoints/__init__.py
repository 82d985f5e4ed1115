"""`restore`, and the formats of the state that releases have written."""
