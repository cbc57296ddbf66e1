"""Files that more than one machine needs: checkpoints, saved models, and the copy of a results folder."""
