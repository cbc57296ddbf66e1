# Full curves of a small LSTM on Multi30k's short sentences, at random settings of Adam, to replay the strategies on.
name: strategies-curves
data: {name: multi30k-tokenized, source: de, target: en, limit: {characters: 60}}
model: {family: lstm, units: 64, layers: 1, encoder: uni, attention: scaled_luong, vocabulary: words, vocabulary_size: 2000, dropout: 0.1}
optimizers: [adam]
modes: [full]
strategies: [random]
seeds: [1]
train: {steps: 360, batch_size: 32, evals: 9}
search: {budget: 60, tune_weight_decay: false}
metrics: [bleu_tokenized]
