from cake.client.registry import server_dir as server_dir  # moved
