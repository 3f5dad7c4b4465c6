from cake.core.sandbox.network.addresses import authority as authority  # moved
from cake.core.sandbox.network.addresses import plain_host as plain_host  # moved
