from cake.presentation.changes import recover as recover  # moved
