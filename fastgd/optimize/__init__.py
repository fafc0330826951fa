"""What all solvers share: the run loop, termination, methods and schedules."""
