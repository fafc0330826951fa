"""Sequential quadratic programming (SQP): the search for a minimum under constraints."""
