from cake.serve.limits import Occupied as Occupied  # moved
from cake.serve.limits import Unavailable as Unavailable  # moved
