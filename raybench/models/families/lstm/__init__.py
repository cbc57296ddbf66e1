"""The attention LSTM of the TensorFlow NMT tutorial. In shapes, H is the number of units and B the batch size."""

from raybench.models.families.lstm.config import LstmConfig

__all__ = ["LstmConfig"]
