"""The attention LSTM of the TensorFlow NMT tutorial. H is the number of units, B the sentences in a batch."""
