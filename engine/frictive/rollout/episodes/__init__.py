"""Episodes: the policy's turns, and between them the user's tools and environments."""
