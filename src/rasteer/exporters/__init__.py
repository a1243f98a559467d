"""Writing a patch in forms that run without rasteer. Each format's module offers `write(plan, draft)`."""
