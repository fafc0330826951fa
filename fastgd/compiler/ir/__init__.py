"""The typed intermediate representation (IR), with its verifier, printer and evaluator."""
