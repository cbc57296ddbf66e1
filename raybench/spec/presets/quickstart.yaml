# A small LSTM on the built-in synthetic English-German corpus: minutes on two cores, with nothing to download.
name: quickstart
model: {family: lstm, units: 64, layers: 1, encoder: uni, attention: luong, dropout: 0.0}
optimizers: [sgd, sgdm, adam]
modes: [default, basic]
strategies: [random, asha, tpe]
seeds: [1, 10, 100]
train: {steps: 270, batch_size: 32, evals: 9}
search: {budget: 4}
