# A small LSTM on the built-in synthetic English-German corpus: minutes on two cores, with nothing to download.
name: quickstart
model: {family: lstm, units: 48, layers: 1, encoder: uni, attention: scaled_luong, dropout: 0.0, vocabulary: words}
# A few trainings can't cover an optimizer's whole range, so each gets the two decades where it does best.
optimizers:
  - {name: sgd, space: {lr: {log: [1e-1, 10]}}}
  - {name: sgdm, space: {lr: {log: [1e-2, 1]}}}
  - {name: adam, space: {lr: {log: [2e-3, 2e-1]}}}
modes: [default, basic]
strategies: [asha]
seeds: auto
train: {steps: 162, batch_size: 28, evals: 9}
search: {budget: 5}
