"""Products, linear solves, loops and statuses that every solver shares."""
