from cake.core.changes.results import Conflict as Conflict  # moved
