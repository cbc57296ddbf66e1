"""`raybench doctor`: is every node fit to train, and how long will an experiment take?"""
