"""What marks cost, against how often they come."""
