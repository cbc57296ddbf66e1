"""Strategies run on recorded learning curves: a simulation, with no training and no Ray cluster."""
