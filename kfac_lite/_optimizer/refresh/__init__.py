"""When statistics are gathered, their moving averages, and the inverses."""
