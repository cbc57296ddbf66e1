# The optimizer study's long runs: SGD and SGDM for 20 epochs on its summarization corpora. It needs a cluster.
name: sgd-20-epochs
data:
  - {name: cnn_dailymail, task: summarization, limit: {train: 30000, validation: 3000, test: 3000}, validation_sample: by_seed}
  - {name: xsum, task: summarization, limit: {train: 30000, validation: 3000, test: 3000}, validation_sample: by_seed}
  - {name: samsum, task: summarization}
# As in the study, the vocabulary is left as it is, and outputs are decoded by the usual recipe of transformers.
model: {family: t5, pretrained: google-t5/t5-small, add_characters: false, clean_up_outputs: true}
optimizers: [sgd, sgdm]
modes: [basic, full]
strategies: [random, successive_halving, hyperband, asha, tpe]
seeds: [1, 10, 100, 1000]
train: {epochs: 20, batch_size: 64, evals: 60}
search: {budget: 10, objective: loss, tune_weight_decay: false}
metrics: [rouge1, rouge2, {name: bertscore, model: microsoft/deberta-large-mnli, curve: false}]
