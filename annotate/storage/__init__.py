"""What annotation reads and writes on disk: takes, cached results and review decisions."""
