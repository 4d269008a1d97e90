"""These modules solve for all rows of one mode, given the other modes."""
