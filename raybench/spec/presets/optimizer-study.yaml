# The optimizer study of Poulos 2024 with T5-small, wide rate ranges and five strategies. It needs a cluster.
name: optimizer-study
data:
  - {name: cnn_dailymail, task: summarization, limit: {train: 30000, validation: 3000, test: 3000}, validation_sample: by_seed}
  - {name: xsum, task: summarization, limit: {train: 30000, validation: 3000, test: 3000}, validation_sample: by_seed}
  - {name: samsum, task: summarization}
  # One model learns the three directions, and a limit counts for each.
  - {name: iwslt2017, task: translation, source: en, target: [de, fr, ro], limit: {train: 10000}}
  - {name: flores200, task: translation, source: en, target: [de, fr, ro], validation_sample: by_seed}
# As in the study, the vocabulary is left as it is, and outputs are decoded by the usual recipe of transformers.
model: {family: t5, pretrained: google-t5/t5-small, add_characters: false, clean_up_outputs: true}
# Their defaults, and their ranges for all but the rate, are already the study's.
optimizers: [sgd, sgdm, adam, adamw, nadam]
modes: [basic, full]
strategies: [random, successive_halving, hyperband, asha, tpe]
seeds: [1, 10, 100, 1000]
train: {epochs: 5, batch_size: 64, evals: 15}
search: {budget: 10, objective: loss, tune_weight_decay: false}
metrics: [rouge1, rouge2, {name: bertscore, model: microsoft/deberta-large-mnli, curve: false}]
