from cake.serve.feed import close_killed_task as close_killed_task  # moved
