# Fine-tunes T5-small on your files: --set data.path=... and, for translation, data.source and data.target.
name: t5-small
data:
  limit: {validation: 100, test: 200}
model: {family: t5, pretrained: google-t5/t5-small}
optimizers:
  - {name: sgd, space: {lr: {log: [1e-3, 3e-1]}}}
  - {name: adam, space: {lr: {log: [3e-5, 3e-3]}}}
modes: [basic]
strategies: [random, successive_halving]
seeds: [1]
train: {steps: 36, batch_size: 8, evals: 3}
search: {budget: 3}
