"""Recording a user's NumPy function on a tape, and importing the tape into the IR."""
