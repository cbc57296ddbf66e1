# A first, small comparison with T5-small. Set data.path and, for translation, data.source and data.target.
name: t5-small
data:
  limit: {validation: 50, test: 200}
model: {family: t5, pretrained: google-t5/t5-small}
# Sized for a laptop. With a GPU, raise train.steps, search.budget and the seeds, and drop these narrow ranges.
optimizers:
  - {name: sgd, space: {lr: {log: [3e-3, 1e-1]}}}
  - {name: adam, space: {lr: {log: [1e-4, 2e-3]}}}
modes: [basic]
strategies: [random, successive_halving]
seeds: [1]
train: {steps: 24, batch_size: 8, evals: 3}
search: {budget: 2}
