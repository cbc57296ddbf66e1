# A small LSTM on the built-in synthetic English-German corpus: minutes on two cores, with nothing to download.
name: quickstart
model: {family: lstm, units: 48, layers: 1, encoder: uni, attention: scaled_luong, dropout: 0.0, vocabulary: words}
optimizers: [sgd, sgdm, adam]
modes: [default, basic]
strategies: [auto]
seeds: auto
train: {steps: 162, batch_size: 28, evals: 9}
search: {budget: 5}
