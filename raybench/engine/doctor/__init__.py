"""`raybench doctor`: checks that every node can train, and estimates how long an experiment will take."""
