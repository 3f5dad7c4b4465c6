from cake.agent.task import attempt as attempt  # moved
