"""Simulates search strategies on recorded learning curves, with no training and no Ray cluster.

A task is one `CurveSet`: the recorded curves of many configurations of one model on one dataset.
"""
