"""Risk sets: an equation in which each row is compared with all the rows that are still at risk."""
