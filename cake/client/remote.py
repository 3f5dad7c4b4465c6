from cake.client.client import RemoteSession as RemoteSession  # moved
