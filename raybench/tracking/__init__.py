"""MLflow: brought level with the journal by one writer, and opened for the user."""
