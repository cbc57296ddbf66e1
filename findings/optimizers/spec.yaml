# The optimizer study's five optimizers in three modes, with a small LSTM on Multi30k's short sentences.
name: optimizers
data: {name: multi30k-tokenized, source: de, target: en, limit: {characters: 60}}
model: {family: lstm, units: 64, layers: 1, encoder: uni, attention: scaled_luong, vocabulary: words, vocabulary_size: 2000, dropout: 0.1}
optimizers: [sgd, sgdm, adam, adamw, nadam]
modes: [default, basic, full]
strategies: [auto]
seeds: auto
train: {steps: 360, batch_size: 32, evals: 9}
search: {budget: 8, tune_weight_decay: false}
metrics: [bleu_tokenized]
report: {study: poulos_2024}
