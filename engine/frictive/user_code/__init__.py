"""A user's own methods and rewards: importing them, and telling when they have changed."""
