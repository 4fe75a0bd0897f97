"""Operators: each folds an entity's time-ordered events into rows, and knows nothing of lateness."""
