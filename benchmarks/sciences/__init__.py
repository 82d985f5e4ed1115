"""The scientific problems, which do not fit a job's mould of a loss and a batch."""
