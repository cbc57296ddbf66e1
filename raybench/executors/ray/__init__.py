"""The Ray executor. Ray Tune carries each trial, and Ray Train's workers, which stay warm, train it."""
