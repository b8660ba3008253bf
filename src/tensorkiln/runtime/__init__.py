"""What back ends make, and what they have in common when it runs."""
