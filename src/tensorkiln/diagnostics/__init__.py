"""Looking into a program: `check`, `profile`, `explain`, the report, and made-up inputs."""
