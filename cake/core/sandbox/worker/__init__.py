"""The process inside the walls.

It imports nothing from the rest of cake, so that any Python 3.11 can run this folder alone.
"""
