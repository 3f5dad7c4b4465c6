from cake.core.control_files.rules import is_control_file as is_control_file  # moved
