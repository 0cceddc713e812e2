"""Making and running Dags and tasks inside a test."""
