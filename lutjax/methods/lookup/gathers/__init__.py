"""The dataflow analysis that describes arrays as sums of gathered rows."""
