"""What the commands that ask or score the judge, and run nothing, are made of."""
