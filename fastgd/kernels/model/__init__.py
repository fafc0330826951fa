"""What the loops are specialised on: rows, losses, penalties and update rules."""
