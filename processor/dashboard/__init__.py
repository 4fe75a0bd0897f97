"""The dashboard, and the report of a replay, which is the same page with its data inside."""
