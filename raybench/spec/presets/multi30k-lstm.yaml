# One attention LSTM on Multi30k German-English, tokenized, for one core.
name: multi30k-lstm
data: {name: multi30k-tokenized, source: de, target: en}
model: {family: lstm, units: 256, layers: 2, encoder: bi, attention: bahdanau, vocabulary: words, vocabulary_size: 6000}
optimizers: [{name: adam, fixed: {lr: 3e-3}}]
modes: [default]
train: {epochs: 3, batch_size: 64, evals: 3, schedule: linear, warmup_steps: 100, label_smoothing: 0.1}
search: {objective: bleu_tokenized}
metrics: [bleu_tokenized]
generate: {method: beam, beam_width: 5, length_penalty: 1}
