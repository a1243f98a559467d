"""Writing a patch in forms that run without rasteer. formats.py says how to add one."""
