from cake.cli.serve import schedule_command as schedule_command  # moved
