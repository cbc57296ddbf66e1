"""Ray: starting or joining a cluster, the warm pool of Train workers, and the Tuner that feeds it."""
