"""The attention LSTM of the TensorFlow NMT tutorial. In shapes, H is the number of units and B the batch size.

Embeddings have width H, and the logits are a linear map without bias. Weights start uniform in ±0.1, and biases at 0.
Dropout acts on the input of every LSTM layer. The decoder starts from the encoder's final states, layer by layer: the
`bi` encoder gives forward 1, backward 1, forward 2 and so on, and the `gnmt` encoder gives its first layer's backward
state and then each upper layer's. Attention's keys are a linear map of the encoder's outputs, and its context is their
weighted sum.
"""

from raybench.models.families.lstm.config import LstmConfig

__all__ = ["LstmConfig"]
